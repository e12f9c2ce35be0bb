#pragma once

#include <map>

#include "lockstep/fsdp/cuts/cut.h"
#include "lockstep/fsdp/layout/unit_plan.h"
#include "lockstep/fsdp/shard_options.h"

namespace lockstep::internal {

using Cuts = std::map<const c10::TensorImpl*, Cut>;

// Of the parameters that ShardOptions::tensor_parallel names, their biases and their adapters.
// Throws if a pattern matches nothing, or if a size does not divide among the `members`.
Cuts plan_cuts(const ShardOptions& options, const UnitPlan& plan, int members);

}  // namespace lockstep::internal
