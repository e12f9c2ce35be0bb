// kernels.h as jobs for a GPU. The arguments have been checked.
#pragma once

#include "lockstep/kernels/kernels.h"

namespace lockstep::internal::kernels::grid {

void adamw(std::span<const AdamWSlice> slices, const AdamWSettings& settings,
           const at::Tensor& factor);
void assign(std::span<const Assignment> assignments);
at::Tensor squared_norm(std::span<const ScaledTensor> tensors, c10::Device device);
at::Tensor any_non_finite(std::span<const at::Tensor> tensors, c10::Device device);

}  // namespace lockstep::internal::kernels::grid
