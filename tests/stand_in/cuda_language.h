// As much of CUDA C++ as Lockstep's kernels use, so that the host's compiler can take their source.
#pragma once

#include <cstdint>
#include <cstring>

#include "lockstep/tests/stand_in/grid.h"

// NOLINTBEGIN(readability-identifier-naming): the names are CUDA's.
#define __global__
#define __device__
#define __grid_constant__
#define __launch_bounds__(threads)
// Blocks run one at a time, so they can all use the same memory.
#define __shared__ static
#define blockIdx (::lockstep::stand_in::block_index())
#define threadIdx (::lockstep::stand_in::thread_index())

inline void __syncthreads() { lockstep::stand_in::wait_for_block(); }

template <typename T>
T __shfl_xor_sync(unsigned /*all_lanes*/, T value, int lane_mask) {
  static_assert(sizeof(T) <= sizeof(std::uint64_t));
  std::uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(T));
  const int lane = static_cast<int>(threadIdx.x) % lockstep::stand_in::kWarpThreads;
  bits = lockstep::stand_in::exchange_in_warp(bits, lane ^ lane_mask);
  std::memcpy(&value, &bits, sizeof(T));
  return value;
}
// NOLINTEND(readability-identifier-naming)
