// kernels.h as jobs for a grid of threads. The arguments have been checked.
#pragma once

#include "lockstep/kernels/cuda/jobs.h"
#include "lockstep/kernels/kernels.h"

namespace lockstep::internal::kernels::grid {

void adamw(const Launcher& launch, std::span<const AdamWSlice> slices,
           const AdamWSettings& settings, const at::Tensor& factor);
void cast(const Launcher& launch, const at::Tensor& out, const at::Tensor& in, double scale);
void accumulate(const Launcher& launch, const at::Tensor& out, const at::Tensor& in, double scale);
at::Tensor squared_norm(const Launcher& launch, std::span<const ScaledTensor> tensors,
                        c10::Device device);
at::Tensor any_non_finite(const Launcher& launch, std::span<const at::Tensor> tensors,
                          c10::Device device);

}  // namespace lockstep::internal::kernels::grid
