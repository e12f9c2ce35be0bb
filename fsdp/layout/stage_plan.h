#pragma once

#include "lockstep/fsdp/layout/unit_plan.h"
#include "lockstep/fsdp/shard_options.h"

namespace lockstep::internal {

// Deals the layers of ShardOptions::pipeline to that many stages, and splits the plan's units so
// that each one's parameters lie on the same stages. Throws if the layers do not fit the model.
void plan_stages(const ShardOptions& options, int stages, UnitPlan& plan);

}  // namespace lockstep::internal
