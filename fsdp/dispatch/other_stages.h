#pragma once

#include <ATen/core/ivalue.h>
#include <span>

#include "lockstep/fsdp/libtorch/operator_traits.h"

namespace lockstep::internal {

// Not collective. Replaces the parameters of other stages that an operator only reads with copies,
// unless it needs their gradients, or runs inside a Pipeline.
void fetch_from_other_stages(const OperatorTraits& traits, std::span<c10::IValue> arguments);

}  // namespace lockstep::internal
