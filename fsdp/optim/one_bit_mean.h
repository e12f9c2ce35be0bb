// A mean over replicas that sends a bit for each element. Each replica takes one chunk of every
// tensor, averages the others' signs with its own values, and sends the signs of that to all.
#pragma once

#include <ATen/core/Tensor.h>
#include <span>

#include "lockstep/fsdp/layout/model_context.h"

namespace lockstep::internal {

struct OneBitOperand {
  at::Tensor values;    // Becomes the mean, with the same bits on all replicas.
  at::Tensor residual;  // What compression has left out so far. It goes into the next mean.
};

// Collective over the replicas, whose operands have the same sizes. An operand's result does not
// depend on the others.
void one_bit_mean(ModelContext& context, std::span<const OneBitOperand> operands);

}  // namespace lockstep::internal
