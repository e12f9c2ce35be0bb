#pragma once

#include <ATen/core/Tensor.h>
#include <map>

#include "lockstep/fsdp/fp8_options.h"
#include "lockstep/fsdp/layout/unit_plan.h"

namespace lockstep::internal {

struct Settings;

// The weights whose products are in FP8.
using Fp8Weights = std::map<const c10::TensorImpl*, Fp8Scaling>;

// `settings` has its units and cuts. Throws if FP8 is asked for and cannot be had.
Fp8Weights plan_fp8(const UnitPlan& plan, const Settings& settings, c10::Device device);

}  // namespace lockstep::internal
