// A transport that sums fragments can read gradients where autograd left them, which saves copying
// them into one buffer first.
#pragma once

#include <ATen/core/Tensor.h>

#include <span>
#include <vector>

#include "lockstep/collectives/transport/transport.h"
#include "lockstep/fsdp/layout.h"

namespace lockstep::internal {

// All of a parameter's gradient, or one term of it.
struct HeldGradient {
  int parameter;
  at::Tensor gradient;
};

// One flat's gradients.
struct FragmentedGradients {
  std::vector<Fragment> fragments;
  std::vector<at::Tensor> memory;  // That they point into.
};

// Whether each parameter has at most one dense gradient, laid out as in the flat, and rows besides.
bool can_fragment(const Layout& layout, std::span<const HeldGradient> held);
FragmentedGradients fragment(const Layout& layout, std::vector<HeldGradient> held);

}  // namespace lockstep::internal
