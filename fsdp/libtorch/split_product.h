// A product whose two gradients are computed apart, so that the weight's can come later.

#pragma once

#include <ATen/core/Tensor.h>

#include "lockstep/fsdp/libtorch/links.h"

namespace lockstep::internal {

// input × weight, whose backward gives the weight nothing. The input's gradient is still a function
// of the weight, as create_graph needs.
at::Tensor product_for_input(const at::Tensor& input, const at::Tensor& weight);

// From the gradient of input × `weight`, which is [inputs, outputs], to the weight's.
at::Tensor weight_gradient(const at::Tensor& input, const at::Tensor& weight,
                           const at::Tensor& gradient);

}  // namespace lockstep::internal
