// Fused loops over flat memory. The tensors of one call are contiguous and on one device, and may
// be empty. Work runs on libtorch's thread pool or the current CUDA stream, is not tracked by
// autograd, and gives the same bits for any number of threads. No call reads a device value on the
// host.
#pragma once

#include <ATen/core/Tensor.h>

#include <span>

namespace lockstep::internal::kernels {

struct AdamWSettings {
  double lr;
  double beta1;
  double beta2;
  double eps;
  double weight_decay;
};

// One parameter's elements. The first five tensors are all float or all double.
struct AdamWSlice {
  at::Tensor param;
  at::Tensor grad;
  at::Tensor exp_avg;
  at::Tensor exp_avg_sq;
  at::Tensor max_exp_avg_sq;  // Defined for AMSGrad only.
  at::Tensor low_precision;   // If defined, gets the new `param` as bf16 or fp16.
  at::Tensor step;            // One int64: the updates so far. Counts this one, even if empty.
  double grad_scale = 1;
};

// Applies torch::optim::AdamW's update to the gradient `grad * grad_scale * factor`. `factor` is
// one double, or undefined for 1. If it is not finite, nothing changes, `step` included.
void adamw(std::span<const AdamWSlice> slices, const AdamWSettings& settings,
           const at::Tensor& factor);

// out = in * scale, or with `adds`, out += in * scale. Each may be double, float, bf16 or fp16, and
// they may be the same tensor. The arithmetic is in float, or in double if either is.
struct Assignment {
  at::Tensor out;
  at::Tensor in{};  // Undefined for zeros.
  double scale = 1;
  bool adds = false;
};

// In any order, so none may write what another uses. On a GPU, some fifty are one launch.
void assign(std::span<const Assignment> assignments);
void cast(const at::Tensor& out, const at::Tensor& in, double scale = 1);
void accumulate(const at::Tensor& out, const at::Tensor& in, double scale = 1);

struct ScaledTensor {
  at::Tensor values;  // float or double
  double scale = 1;
};

// Returns the sum of all (value * scale)^2, as a double scalar on `device`. It does not overflow
// for finite floats.
at::Tensor squared_norm(std::span<const ScaledTensor> tensors, c10::Device device);

// Returns whether any value is infinite or NaN, as a bool scalar on `device`. Each tensor may be
// double, float, bf16 or fp16.
at::Tensor any_non_finite(std::span<const at::Tensor> tensors, c10::Device device);

}  // namespace lockstep::internal::kernels
