// The layers' inner loops on the CPU, for one thread. Every instruction set gives the same bits.
#pragma once

#include <cstdint>

#include "lockstep/kernels/cpu_loops.h"
#include "lockstep/kernels/layer_calls.h"

namespace lockstep::internal::kernels {

// Each covers [begin, end) of its call's rows, tokens or elements.
void run_loop(InstructionSet set, const CrossEntropyCall& call, int64_t begin, int64_t end);
void run_loop(InstructionSet set, const RopeCall& call, int64_t begin, int64_t end);
void run_loop(InstructionSet set, const GatedCall& call, int64_t begin, int64_t end);
void run_loop(InstructionSet set, const RmsNormCall& call, int64_t begin, int64_t end);
void run_loop(InstructionSet set, const PickRowsCall& call, int64_t begin, int64_t end);
void run_loop(InstructionSet set, const DotRowsCall& call, int64_t begin, int64_t end);

}  // namespace lockstep::internal::kernels
