#pragma once

#include <memory>

#include "lockstep/collectives/transport/transport.h"

namespace lockstep::internal {

// Carries a device's tensors over a transport for host tensors. Each call blocks the host, so
// nothing overlaps; its use is that ranks may share a GPU.
std::unique_ptr<Transport> make_staged_transport(std::unique_ptr<Transport> host);

}  // namespace lockstep::internal
