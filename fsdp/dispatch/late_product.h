#pragma once

#include <ATen/core/ivalue.h>
#include <span>

#include "lockstep/fsdp/libtorch/operator_traits.h"

namespace lockstep::internal {

// If the operator is a product with a weight whose model is collecting LateGradients, its result.
// Otherwise undefined.
at::Tensor run_with_late_weight(const OperatorTraits& traits,
                                std::span<const c10::IValue> arguments);

}  // namespace lockstep::internal
