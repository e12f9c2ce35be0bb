#pragma once

#include <ATen/Parallel.h>

// Resolves to whichever OpenMP runtime libtorch has loaded, if any.
extern "C" __attribute__((weak)) void omp_set_num_threads(int threads);

namespace lockstep::internal {

// For a thread that runs operators beside training. It would otherwise start OpenMP threads of its
// own, which spin on the cores that compute needs.
inline void stay_single_threaded() {
  at::get_num_threads();  // Runs libtorch's lazy per-thread set-up, which would undo the next line.
  if (omp_set_num_threads != nullptr) omp_set_num_threads(1);
}

}  // namespace lockstep::internal
