#pragma once

#include "lockstep/fsdp/layout/unit_plan.h"

namespace lockstep::internal {

// Marks the units whose experts are spread over `ranks`, if those are several. Throws if a layer
// cannot be.
void plan_experts(int ranks, UnitPlan& plan);

}  // namespace lockstep::internal
