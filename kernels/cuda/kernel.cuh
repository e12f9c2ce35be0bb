// The one CUDA kernel, which runs any job, and all that needs a block's threads to work together.
// It includes no libtorch and none of CUDA's headers.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "lockstep/kernels/cuda/jobs.h"

namespace lockstep::internal::kernels::grid {

inline constexpr int kWarpThreads = 32;

// Every thread gets all threads' values combined, in a fixed order.
template <typename T, typename Combine>
__device__ T combine_block(T value, const Combine& combine) {
  __shared__ T of_warps[kBlockThreads / kWarpThreads];
  for (int distance = kWarpThreads / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(0xffffffffU, value, distance));
  }
  if (threadIdx.x % kWarpThreads == 0) of_warps[threadIdx.x / kWarpThreads] = value;
  __syncthreads();
  value = of_warps[0];
  for (int i = 1; i < kBlockThreads / kWarpThreads; ++i) value = combine(value, of_warps[i]);
  // Before a second call writes there again.
  __syncthreads();
  return value;
}

template <typename T>
__device__ T sum_block(T value) {
  return combine_block(value, [](T a, T b) { return a + b; });
}

// Calls visit(index, Width<N>()) for this thread's share of an aligned row.
template <typename Visit>
__device__ void walk_row(int64_t columns, int thread, const Visit& visit) {
  const int64_t tail = columns - (columns % kPackElements);
  for (int64_t i = thread * kPackElements; i < tail; i += kBlockThreads * kPackElements) {
    visit(i, Width<kPackElements>());
  }
  if (tail + thread < columns) visit(tail + thread, Width<1>());
}

// It reads the row twice: for the softmax's highest term and its sum together, and for the
// gradient.
template <typename T, bool kIsCapped>
__device__ void cross_entropy_row(const CrossEntropy& job, int64_t row, int thread) {
  using Math = MathType<T, T>;
  T* logits = job.logits.as<T>() + (row * job.row_stride);
  const int64_t target = job.targets[row];
  if (target == job.ignored_target || target < 0 || target >= job.columns) {
    const Math filler = target == job.ignored_target ? 0 : std::numeric_limits<Math>::quiet_NaN();
    if (thread == 0) job.losses.as<Math>()[row] = filler;
    if (!job.leaves_gradient) return;
    for (int64_t i = thread; i < job.columns; i += kBlockThreads) logits[i] = convert<T>(filler);
    return;
  }

  const auto cap = static_cast<Math>(job.soft_cap);
  const auto higher = [](Math a, Math b) { return a > b ? a : b; };
  const Math chosen = capped<kIsCapped>(logits[target], cap).value;
  Math own_highest = std::numeric_limits<Math>::lowest();
  Math own_sum = 0;
  walk_row(job.columns, thread, [&](int64_t at, auto width) {
    auto pack = load(logits + at, width);
    Pack<Math, decltype(width)::value> seen;
    const Math before = own_highest;
    for (int i = 0; i < width; ++i) {
      seen[i] = capped<kIsCapped>(pack[i], cap).value;
      own_highest = higher(own_highest, seen[i]);
    }
    own_sum *= exponential(before - own_highest);
    for (int i = 0; i < width; ++i) own_sum += exponential(seen[i] - own_highest);
  });
  const Math highest = combine_block(own_highest, higher);
  const Math sum = sum_block(own_sum * exponential(own_highest - highest));
  if (thread == 0) job.losses.as<Math>()[row] = std::log(sum) - (chosen - highest);
  if (!job.leaves_gradient) return;

  const Math weight = job.weights.data == nullptr ? 1 : job.weights.as<Math>()[row];
  const LogitGradient<kIsCapped, Math> gradient{cap, highest, 1 / sum, weight};
  walk_row(job.columns, thread, [&](int64_t at, auto width) {
    auto pack = load(logits + at, width);
    for (int i = 0; i < width; ++i) pack[i] = gradient(pack[i], at + i == target);
    store(logits + at, pack);
  });
}

// __grid_constant__ lets threads index the job where it is, rather than each copying it.
template <typename Kind>
__global__ void __launch_bounds__(kBlockThreads) run_job(const __grid_constant__ Kind job) {
  const int64_t block = blockIdx.x;
  const int thread = static_cast<int>(threadIdx.x);
  if constexpr (std::is_same_v<Kind, CrossEntropy>) {
    job.specialise([&](auto type, auto is_capped) {
      cross_entropy_row<decltype(type), decltype(is_capped)::value>(job, block, thread);
    });
  } else if constexpr (std::is_same_v<Kind, Largest>) {
    const uint32_t most =
        combine_block(job.run(block, thread), [](uint32_t a, uint32_t b) { return a > b ? a : b; });
    if (thread == 0) job.largest[block] = std::bit_cast<float>(most);
  } else if constexpr (std::is_void_v<decltype(job.run(block, thread))>) {
    job.run(block, thread);
  } else {
    const double total = sum_block(job.run(block, thread));
    if (thread == 0) job.sums[block] = total;
  }
}

}  // namespace lockstep::internal::kernels::grid
