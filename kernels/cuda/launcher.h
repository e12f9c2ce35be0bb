// The way to a GPU's kernels. A build without CUDA links absent.cc, in which each call throws.
#pragma once

#include <ATen/core/Tensor.h>

#include "lockstep/kernels/cuda/jobs.h"

namespace lockstep::internal::kernels::grid {

// Jobs get a tensor's address from these alone, so that the tests' stand-in GPU sees what they use.
const void* address_to_read(const at::Tensor& tensor);
void* address_to_write(const at::Tensor& tensor);

// On the GPU's current stream. Throws if CUDA refuses.
void launch(c10::Device device, const Job& job);

}  // namespace lockstep::internal::kernels::grid
