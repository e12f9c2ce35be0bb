#pragma once

#include <c10/util/intrusive_ptr.h>

#include <chrono>
#include <memory>
#include <string>

#include "lockstep/collectives/transport/messenger.h"

namespace c10d {
class Store;
}  // namespace c10d

namespace lockstep::internal {

// Collective. Connects every pair of ranks through c10d's Gloo, listening on `address` alone.
std::shared_ptr<Messenger> make_gloo_messenger(const c10::intrusive_ptr<c10d::Store>& store,
                                               int rank, int size, const std::string& address,
                                               std::chrono::milliseconds timeout);

}  // namespace lockstep::internal
