#pragma once

#include <ATen/core/Tensor.h>

namespace lockstep::internal {

// Multiplies each group of consecutive `rows` by its own matrix of `weight`, [groups, outputs,
// inputs]. `counts` has the groups' sizes, and `ends` their running total, on the device. If that
// is empty, each group has a product of its own.
at::Tensor grouped_linear(const at::Tensor& rows, const at::Tensor& weight, at::IntArrayRef counts,
                          const at::Tensor& ends);

}  // namespace lockstep::internal
