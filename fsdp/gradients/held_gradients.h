// How one flat's gradients get from where autograd left them to a transport: in one buffer, or, if
// the transport sums fragments, without that copy.
#pragma once

#include <ATen/core/Tensor.h>

#include <span>
#include <vector>

#include "lockstep/collectives/transport/transport.h"
#include "lockstep/fsdp/layout/layout.h"

namespace lockstep::internal {

// All of a parameter's gradient, or one term of it.
struct HeldGradient {
  int parameter;
  at::Tensor gradient;
};

// `whole` is laid out as the flat is. If it `is_new`, it is overwritten, with zeros where there is
// no gradient. The usual gradients are all one launch.
void add_to_buffer(const Layout& layout, std::span<const HeldGradient> held,
                   const at::Tensor& whole, bool is_new);

// One flat's gradients.
struct FragmentedGradients {
  std::vector<Fragment> fragments;
  std::vector<at::Tensor> memory;  // That they point into.
};

// Whether each parameter has at most one dense gradient, laid out as in the flat, and rows besides.
bool can_fragment(const Layout& layout, std::span<const HeldGradient> held);
FragmentedGradients fragment(const Layout& layout, std::vector<HeldGradient> held);

// Whether any element may have more than one gradient among these.
bool needs_sums(std::span<const HeldGradient> held);

}  // namespace lockstep::internal
