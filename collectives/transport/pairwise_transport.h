#pragma once

#include <memory>
#include <vector>

#include "lockstep/collectives/transport/messenger.h"
#include "lockstep/collectives/transport/transport.h"

namespace lockstep::internal {

// Collectives on host tensors, made of sends and receives. Gloo's own all-gather and reduce-scatter
// are slower, and cannot be aborted.
//
// `members` are ranks of the world, and this one is `members[rank]`. A group of one needs no
// messenger, and works on any device.
std::unique_ptr<Transport> make_pairwise_transport(std::shared_ptr<Messenger> messenger,
                                                   std::vector<int> members, int rank);

}  // namespace lockstep::internal
