#pragma once

#include <memory>

#include "lockstep/collectives/control/timeline.h"
#include "lockstep/collectives/streams/streams.h"

namespace lockstep::internal {

// Tells `timeline`, which must outlive the result, of every task and of the compute stream's waits.
std::unique_ptr<Streams> make_timed_streams(std::unique_ptr<Streams> inner, Timeline& timeline);

// The host's clock on a CPU. Otherwise the device's events, and it waits for the device once.
Timeline::StartStopwatch stopwatches_for(c10::Device device);

}  // namespace lockstep::internal
