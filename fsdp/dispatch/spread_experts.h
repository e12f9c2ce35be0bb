#pragma once

#include <ATen/core/Tensor.h>

#include "lockstep/fsdp/dispatch/product.h"
#include "lockstep/operators/routing.h"

namespace lockstep::internal {

// Not collective. Returns the results for the tokens' rows, from the ranks that have the experts of
// `weight`'s layer. Backward asks them again, and they keep their weights' gradients.
at::Tensor run_spread_experts(const Viewed& weight, const at::Tensor& tokens,
                              const Routing& routing);

}  // namespace lockstep::internal
