#pragma once

#include <c10/util/intrusive_ptr.h>

#include <chrono>
#include <string>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "lockstep/collectives/launch/placement.h"
#include "lockstep/collectives/network/tree.h"

namespace lockstep::internal {

// What a rank has once all ranks have found each other. A world of one has no store and no links.
struct Rendezvous {
  Placement placement;  // With the local rank and size filled in.
  c10::intrusive_ptr<c10d::Store> store{};
  std::string address{};  // Where this rank listens: loopback, if the job is on one host.
  Trees trees{};
};

// Collective. Throws, on every rank that arrived, if one is missing or does not fit the world.
Rendezvous rendezvous(const Placement& placement, std::chrono::milliseconds timeout);
// The same, in the host program's store.
Rendezvous rendezvous(int rank, int size, const c10::intrusive_ptr<c10d::Store>& store,
                      std::chrono::milliseconds timeout);

}  // namespace lockstep::internal
