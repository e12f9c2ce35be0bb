#pragma once

#include <ATen/core/Tensor.h>
#include <cstdint>

namespace lockstep::internal {

struct AttentionSettings {
  at::IntArrayRef lengths;
  std::int64_t window;
  double scale;
  double soft_cap;  // 0 for none.
  double dropout;
};

// For what libtorch has no fused kernel: a soft cap, and outside CUDA's half precision a window.
// It takes a block of queries at a time, with just the keys that they see, and backward makes each
// block's weights again. The tensors are [tokens, heads, size].
at::Tensor blockwise_attention(const at::Tensor& query, const at::Tensor& key,
                               const at::Tensor& value, const AttentionSettings& settings);

// A few numbers, copied without making the host wait.
at::Tensor upload(at::IntArrayRef numbers, const at::TensorOptions& options);

}  // namespace lockstep::internal
