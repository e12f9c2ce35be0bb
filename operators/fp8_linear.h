// A linear layer's products in FP8, by torchao's recipes. Inputs are [..., inputs], and weights are
// [inputs, outputs] in either order of memory.
#pragma once

#include <ATen/core/Tensor.h>

namespace lockstep::internal {

// Whether their sizes allow it.
bool suits_fp8(const at::Tensor& input, const at::Tensor& weight);

// Differentiable, once. With `is_gradient`, the input takes the format of gradients.
at::Tensor fp8_product(const at::Tensor& input, const at::Tensor& weight, bool is_per_row,
                       bool is_gradient);
// What its backward gives the weight, which is not read.
at::Tensor fp8_weight_gradient(const at::Tensor& input, const at::Tensor& weight,
                               const at::Tensor& gradient, bool is_per_row);

}  // namespace lockstep::internal
