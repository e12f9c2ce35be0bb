#pragma once

#include <cuda_runtime_api.h>

#include "lockstep/kernels/cuda/jobs.h"

namespace lockstep::internal::kernels::grid {

// Enqueues one kernel on a stream of the current device. Returns whether the launch was accepted.
[[nodiscard]] cudaError_t enqueue(const Job& job, cudaStream_t stream);

}  // namespace lockstep::internal::kernels::grid
