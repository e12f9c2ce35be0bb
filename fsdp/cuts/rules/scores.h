// For softmaxes and losses along a dimension that is cut.

#pragma once

#include <ATen/autocast_mode.h>
#include <ATen/core/Tensor.h>
#include <limits>

namespace lockstep::internal {

// A wide copy, as backward needs it and the caller may overwrite the scores. It has no -inf, since
// a row of those alone would give a log-sum-exp whose gradient is NaN.
inline at::Tensor for_log_sum_exp(const at::Tensor& scores) {
  at::Tensor copy = scores.to(c10::promoteTypes(scores.scalar_type(), at::kFloat),
                              /*non_blocking=*/false, /*copy=*/true);
  copy.tensor_data().clamp_min_(std::numeric_limits<float>::lowest());
  return copy;
}

// That of a result which autocast, if it is on, computes in float.
inline at::ScalarType dtype_under_autocast(const at::Tensor& input) {
  return at::autocast::is_autocast_enabled(input.device().type())
             ? c10::promoteTypes(input.scalar_type(), at::kFloat)
             : input.scalar_type();
}

}  // namespace lockstep::internal
