#pragma once

#include <c10/core/Device.h>

#include "lockstep/kernels/cuda/jobs.h"

namespace lockstep::internal::kernels::grid {

// Launches on a GPU's current stream, and throws if CUDA refuses. A build without CUDA links
// absent.cc, which throws at once.
Launcher launcher_for(c10::Device device);

}  // namespace lockstep::internal::kernels::grid
