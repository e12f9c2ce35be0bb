// FP8's inner loops on the CPU, for one thread.
#pragma once

#include <cstdint>

#include "lockstep/kernels/cpu_loops.h"
#include "lockstep/kernels/fp8_calls.h"

namespace lockstep::internal::kernels {

inline constexpr int64_t kFp8TileSide = 64;

// Each does one task: a run, a band of kFp8TileSide rows, or a run.
void run_task(InstructionSet set, const LargestCall& call, int64_t task);
void run_task(InstructionSet set, const Fp8CastCall& call, int64_t task);
void run_task(InstructionSet set, const Fp8RestoreCall& call, int64_t task);

}  // namespace lockstep::internal::kernels
