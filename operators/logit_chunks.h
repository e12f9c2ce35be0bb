// The work of linear_cross_entropy, below autograd: logits are made for a *chunk* of rows at a
// time, replaced with their gradient, and multiplied out before the next chunk takes their place.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <cstdint>

namespace lockstep::internal {

struct LinearLoss {
  at::Tensor input;   // [rows, width]
  at::Tensor weight;  // [classes, width]
  at::Tensor bias;    // Or undefined.
  at::Tensor target;  // [rows]
  std::int64_t ignore_index;
  double soft_cap;  // 0 for none.
  std::int64_t max_logit_bytes;
};

// Of the input, the weight and the bias.
using LinearGradients = std::array<at::Tensor, 3>;
using WantedGradients = std::array<bool, 3>;

struct LinearLossResult {
  at::Tensor losses;  // By row.
  LinearGradients gradients;
};

// What one row of logits takes, with its padding.
std::int64_t logit_row_bytes(const at::Tensor& weight);

// The gradients are of the sum of each row's loss times its weight, or times 1 if `row_weights` is
// undefined.
LinearLossResult evaluate(const LinearLoss& loss, WantedGradients wanted,
                          const at::Tensor& row_weights);

}  // namespace lockstep::internal
