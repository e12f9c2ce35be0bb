#pragma once

#include <memory>

#include "lockstep/collectives/control/monitor.h"
#include "lockstep/collectives/streams/streams.h"

namespace lockstep::internal {

// Streams for a CPU. Waits throw a WorldError once the world has failed or the time-out has passed.
// Call monitor.stop_waking() before destroying them.
std::unique_ptr<Streams> make_host_streams(Monitor& monitor);

}  // namespace lockstep::internal
