#pragma once

#include <c10/core/Device.h>

#include <memory>

#include "lockstep/collectives/control/monitor.h"
#include "lockstep/collectives/streams/streams.h"

namespace lockstep::internal {

// Streams for an accelerator, through libtorch's device-neutral interface. The compute stream is
// whichever is current on the calling thread. Nothing but drain() blocks the host.
std::unique_ptr<Streams> make_device_streams(c10::Device device, Monitor& monitor);

}  // namespace lockstep::internal
