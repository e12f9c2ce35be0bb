// Rotary positions.

#pragma once

#include <ATen/core/Tensor.h>
#include <cstdint>

#include "lockstep/tools/transformer/llama_config.h"

namespace transformer {

/// From [...] positions to [2, ..., head_dim / 2]: the cosines and sines of their angles. They are
/// in float whatever the model's dtype, as in transformers.
at::Tensor rotation_for(const at::Tensor& positions, const RopeConfig& rope, std::int64_t head_dim);

/// `heads` is [batch, length, heads, head_dim]. Element i is paired with element i + head_dim / 2.
at::Tensor rotate(const at::Tensor& heads, const at::Tensor& rotation, bool fused);

}  // namespace transformer
