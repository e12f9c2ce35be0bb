#pragma once

#include <ATen/core/ivalue.h>
#include <span>

#include "lockstep/fsdp/libtorch/operator_traits.h"

namespace lockstep::internal {

// If the operator is a product with an FP8 weight, returns its result. Otherwise it is undefined.
// The arguments have been cast, and the weight's unit is open.
at::Tensor run_in_fp8(const OperatorTraits& traits, std::span<const c10::IValue> arguments);

}  // namespace lockstep::internal
