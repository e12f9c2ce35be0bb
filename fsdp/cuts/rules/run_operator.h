#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/stack.h>

#include "lockstep/fsdp/libtorch/operator_traits.h"

namespace lockstep::internal {

// Collective over the team. Runs an operator that has cut tensors among its arguments: by its rule,
// or else on whole tensors, which is slower and as right.
void run_on_cut_tensors(const c10::OperatorHandle& op, const OperatorTraits& traits,
                        torch::jit::Stack& stack);

}  // namespace lockstep::internal
