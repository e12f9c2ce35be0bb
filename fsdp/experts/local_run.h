#pragma once

#include <ATen/core/Tensor.h>

#include "lockstep/fsdp/local_experts.h"
#include "lockstep/operators/common.h"

namespace lockstep::internal {

// Runs the user's function, and checks its result.
inline at::Tensor apply_experts(const ExpertFunction& function, const at::Tensor& rows,
                                const LocalExperts& experts) {
  at::Tensor result = function(rows, experts);
  const Requirements require("Experts");
  require.floating({{"rows", rows}, {"its function's result", result}});
  require(result.dim() == 2 && result.size(0) == rows.size(0),
          "a function that returns a matrix of ", rows.size(0), " rows, not ", result.sizes());
  return result;
}

}  // namespace lockstep::internal
