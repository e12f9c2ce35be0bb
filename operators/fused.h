// Fused operators, for any model, sharded or not. They take float, double, bf16 or fp16, on the CPU
// or CUDA, and compute in at least float. They can be differentiated once: a backward with
// create_graph throws, except in rms_norm on CUDA, which is libtorch's. None is collective or makes
// the host wait, and unsuitable arguments throw an Error.
#pragma once

#include <ATen/core/Reduction.h>
#include <ATen/core/Tensor.h>
#include <torch/arg.h>

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

namespace lockstep {

struct LinearCrossEntropyOptions {
  /// One value for each class, or undefined.
  TORCH_ARG(at::Tensor, bias) = {};
  /// Rows with this target have no loss and no gradient, and do not count in a mean.
  TORCH_ARG(std::int64_t, ignore_index) = -100;
  /// Logits become soft_cap * tanh(logit / soft_cap), as in Gemma 2.
  TORCH_ARG(std::optional<double>, soft_cap) = std::nullopt;
  TORCH_ARG(at::Reduction::Reduction, reduction) = at::Reduction::Mean;
  /// The most logits held at once, though never less than a row. By default, 1 GiB on CUDA, and on
  /// the CPU 512 rows up to 256 MiB.
  TORCH_ARG(std::optional<std::int64_t>, max_logit_bytes) = std::nullopt;
};

/// cross_entropy(linear(input, weight, bias), target), with only some rows' logits held at a time.
/// `input` is [..., width], `weight` is [classes, width], and `target` is [...] of int64. The
/// result is float, or double if the input is. A target that is neither a class nor ignored throws
/// on the CPU, and gives NaN on CUDA.
///
/// A sum or a mean works out its gradients at once, and holds them until backward, so evaluate
/// under torch::NoGradGuard. In fp16, or with no reduction, backward makes the logits again
/// instead.
at::Tensor linear_cross_entropy(const at::Tensor& input, const at::Tensor& weight,
                                const at::Tensor& target,
                                const LinearCrossEntropyOptions& options = {});

/// input / sqrt(mean(input^2) + eps) * weight, over the last dimension, in the input's dtype.
at::Tensor rms_norm(const at::Tensor& input, const at::Tensor& weight, double eps = 1e-6);

/// Rotary position embedding of `input`, which is [batch, length, heads, size]. As in Llama,
/// element i of a head is paired with element i + size / 2. `cos` and `sin` are [length, size / 2],
/// or [batch, length, size / 2], and must not require grad. Keep them in float, or they are
/// converted.
at::Tensor rope(const at::Tensor& input, const at::Tensor& cos, const at::Tensor& sin);

struct AttentionOptions {
  /// Of the sequences that lie end to end in the rows, row after row, and do not attend to each
  /// other. By default, each row is one.
  TORCH_ARG(std::vector<std::int64_t>, lengths) = {};
  /// A token attends to this many at most, counting itself.
  TORCH_ARG(std::optional<std::int64_t>, window) = std::nullopt;
  /// Multiplies the scores. By default, 1 / sqrt(size).
  TORCH_ARG(std::optional<double>, scale) = std::nullopt;
  /// Scores then become soft_cap * tanh(score / soft_cap), as in Gemma 2.
  TORCH_ARG(std::optional<double>, soft_cap) = std::nullopt;
  TORCH_ARG(double, dropout) = 0;
};

/// Causal self-attention, without a mask of a whole row. `query` and the result are [batch, length,
/// heads, size]. `key` and `value` may have fewer heads, each for a group of consecutive queries.
at::Tensor causal_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                            const AttentionOptions& options = {});

/// silu(gate) * up, for tensors of one shape and dtype.
at::Tensor swiglu(const at::Tensor& gate, const at::Tensor& up);
/// gelu(gate, approximate) * up, likewise. `approximate` is "none" or "tanh".
at::Tensor geglu(const at::Tensor& gate, const at::Tensor& up,
                 std::string_view approximate = "none");

}  // namespace lockstep
