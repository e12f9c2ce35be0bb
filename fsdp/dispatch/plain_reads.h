#pragma once

#include <ATen/core/ivalue.h>
#include <span>

#include "lockstep/fsdp/libtorch/operator_traits.h"

namespace lockstep::internal {

// Not collective. If an operator reads nothing but parameters, replaces some with copies of their
// masters: those of other stages, and those that a gather would round to FP8. It does not if it
// needs their gradients, or runs inside a Pipeline. A layer's operator has an input too, and on
// another stage is left to be refused, since this rank's buffers for that layer are stale.
void fetch_for_plain_read(const OperatorTraits& traits, std::span<c10::IValue> arguments);

}  // namespace lockstep::internal
