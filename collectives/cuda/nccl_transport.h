#pragma once

#include <chrono>
#include <memory>

#include "lockstep/collectives/control/monitor.h"
#include "lockstep/collectives/cuda/communicator.h"
#include "lockstep/collectives/transport/transport.h"

namespace lockstep::internal {

// Connects `communicator`, and serves every dtype and reduction with the few that it has.
std::unique_ptr<Transport> make_nccl_transport(std::shared_ptr<Communicator> communicator, int rank,
                                               int size, std::chrono::milliseconds timeout,
                                               Monitor& monitor);

}  // namespace lockstep::internal
