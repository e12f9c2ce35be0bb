#pragma once

#include <ATen/core/Tensor.h>
#include <algorithm>
#include <span>

#include "lockstep/offload/slab.h"

namespace lockstep::internal {

// The elements of a parameter's gradient that this rank owns: sum * scale * factor.
struct Gradient {
  int parameter;
  Slab sum;
  double scale;
  at::Tensor factor;             // A double scalar, or undefined for 1.
  bool is_replicas_own = false;  // The gradient is then the mean of all replicas' such.
};

// Calls `visit` with each run of gradients that share a factor, which is usually all of them.
template <typename AnyGradient, typename Visit>
void for_each_factor(std::span<const AnyGradient> gradients, const Visit& visit) {
  while (!gradients.empty()) {
    const auto other = std::ranges::find_if(
        gradients, [&](const Gradient& each) { return !each.factor.is_same(gradients[0].factor); });
    visit(std::span<const AnyGradient>(gradients.begin(), other));
    gradients = {other, gradients.end()};
  }
}

}  // namespace lockstep::internal
