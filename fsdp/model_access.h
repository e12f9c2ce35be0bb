#pragma once

#include <memory>
#include <utility>

#include "lockstep/fsdp/sharded_model.h"

namespace lockstep::internal {

// The way from the public handle to what is behind it.
class ModelAccess {
 public:
  static ShardedModel make(World world, std::shared_ptr<Engine> engine) {
    return {std::move(world), std::move(engine)};
  }
  static const std::shared_ptr<Engine>& engine(const ShardedModel& model) { return model.engine_; }
};

}  // namespace lockstep::internal
