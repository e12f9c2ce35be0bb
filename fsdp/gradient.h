#pragma once

#include <ATen/core/Tensor.h>

#include <span>

#include "lockstep/fsdp/model_context.h"

namespace lockstep::internal {

// The elements of a parameter's gradient that this rank owns: sum * scale * factor.
struct Gradient {
  int parameter;
  at::Tensor sum;
  double scale;
  at::Tensor factor;  // A double scalar, or undefined for 1.
};

// Collective over all ranks. The L2 norm of the whole gradients, as a double scalar on the device.
at::Tensor gradient_norm(ModelContext& context, std::span<const Gradient> gradients);

}  // namespace lockstep::internal
