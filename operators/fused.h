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

/// silu(gate) * up, for tensors of one shape and dtype.
at::Tensor swiglu(const at::Tensor& gate, const at::Tensor& up);
/// gelu(gate, approximate) * up, likewise. `approximate` is "none" or "tanh".
at::Tensor geglu(const at::Tensor& gate, const at::Tensor& up,
                 std::string_view approximate = "none");

}  // namespace lockstep
