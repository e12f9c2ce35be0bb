#pragma once

#include <string>

#include "lockstep/fsdp/checkpoint/sections/section.h"
#include "lockstep/fsdp/optim/sharded_optimizer.h"

namespace lockstep::internal {

Section optimizer_section(const std::string& name, ShardedOptimizer& optimizer);

}  // namespace lockstep::internal
