#pragma once

#include <memory>
#include <utility>

#include "lockstep/collectives/runtime.h"
#include "lockstep/collectives/world.h"

namespace lockstep::internal {

// The way from the public handle to what is behind it.
class WorldAccess {
 public:
  static World make(std::shared_ptr<Runtime> runtime) { return World(std::move(runtime)); }
  static Runtime& runtime(const World& world) { return *world.runtime(); }
  static std::weak_ptr<Runtime> watch(const World& world) { return world.runtime(); }
};

}  // namespace lockstep::internal
