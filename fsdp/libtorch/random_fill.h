#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <span>

namespace lockstep::internal {

// For `normal_` or `uniform_` on a large, contiguous CPU tensor: leaves `generator` as the operator
// would, without touching the tensor. Returns false, having changed nothing, for any other call, or
// if this libtorch draws its numbers in a way that cannot be skipped.
bool skip_random_fill(const c10::OperatorHandle& op, std::span<const c10::IValue> arguments,
                      const at::Generator& generator);

}  // namespace lockstep::internal
