#pragma once

#include <functional>

#include "lockstep/collectives/runtime.h"
#include "lockstep/collectives/world.h"

namespace lockstep::internal {

// lockstep::init(), with a chance to wrap or replace the streams and the transport.
World init(const InitOptions& options, const std::function<void(Runtime::Backend&)>& adapt);

}  // namespace lockstep::internal
