#pragma once

#include <ATen/core/Tensor.h>
#include <cstdint>
#include <vector>

namespace lockstep::internal {

// A product's gradient to its weight, which a backward has left to be computed later.
struct LateGradient {
  at::Tensor input;
  at::Tensor weight;    // [inputs, outputs], with its history.
  at::Tensor gradient;  // Of the result.
  std::int64_t input_version;
};

struct LateGradients {
  // Whether products that run now leave their weights' gradients here.
  bool is_collecting = false;
  std::vector<LateGradient> pending;
};

}  // namespace lockstep::internal
