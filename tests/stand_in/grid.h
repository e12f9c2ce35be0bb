// Runs a CUDA kernel's threads on the CPU. Blocks run one after another, and a thread runs until it
// ends or waits for others. A warp gets as far ahead of the rest as it can, and blocks take their
// threads forwards and backwards in turn, so a missing barrier gives a wrong result.
#pragma once

#include <cstdint>

#include "absl/functional/function_ref.h"

namespace lockstep::stand_in {

inline constexpr int kWarpThreads = 32;

struct Index {
  unsigned x = 0;
};

// One grid at a time. `threads` is a multiple of a warp's.
void run_grid(std::int64_t blocks, int threads, absl::FunctionRef<void()> kernel);

// For the kernel's threads. It is a fault if only some of the block, or of the warp, make a call.
Index block_index();
Index thread_index();
void wait_for_block();
// Returns the `value` that lane `source` of this warp gave.
std::uint64_t exchange_in_warp(std::uint64_t value, int source);

}  // namespace lockstep::stand_in
