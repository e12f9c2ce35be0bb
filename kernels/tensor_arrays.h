// How a kernel gets at a tensor's memory, on either device. An undefined tensor gives null.
#pragma once

#include <ATen/core/Tensor.h>

#include "lockstep/kernels/array.h"
#include "lockstep/kernels/cuda/launcher.h"

namespace lockstep::internal::kernels {

inline Dtype dtype_of(const at::Tensor& tensor) {
  if (tensor.scalar_type() == at::kDouble) return Dtype::kDouble;
  if (tensor.scalar_type() == at::kBFloat16) return Dtype::kBFloat16;
  return tensor.scalar_type() == at::kHalf ? Dtype::kHalf : Dtype::kFloat;
}

inline ConstArray reading(const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  return {tensor.is_cpu() ? tensor.const_data_ptr() : grid::address_to_read(tensor),
          dtype_of(tensor)};
}

inline Array writing(const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  return {tensor.is_cpu() ? tensor.mutable_data_ptr() : grid::address_to_write(tensor),
          dtype_of(tensor)};
}

}  // namespace lockstep::internal::kernels
