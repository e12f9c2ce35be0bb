#pragma once

#include <ATen/core/ivalue.h>
#include <span>

#include "lockstep/fsdp/libtorch/operator_traits.h"

namespace lockstep::internal {

// Not collective. If an operator reads nothing but parameters, replaces those of other stages with
// copies, unless it needs their gradients or runs inside a Pipeline. A layer's operator has an
// input too, and is left to be refused: this rank's buffers for that layer are stale.
void fetch_from_other_stages(const OperatorTraits& traits, std::span<c10::IValue> arguments);

}  // namespace lockstep::internal
