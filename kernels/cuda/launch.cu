// The only code that nvcc compiles. It includes no libtorch.
#include <limits>
#include <type_traits>

#include "lockstep/kernels/cuda/launch.h"

namespace lockstep::internal::kernels::grid {
namespace {

constexpr int kWarpThreads = 32;

// Thread 0 gets the total. The order of the additions is fixed.
__device__ double block_sum(double value) {
  __shared__ double warp_sums[kBlockThreads / kWarpThreads];
  for (int distance = kWarpThreads / 2; distance > 0; distance /= 2) {
    value += __shfl_down_sync(0xffffffffU, value, distance);
  }
  if (threadIdx.x % kWarpThreads == 0) warp_sums[threadIdx.x / kWarpThreads] = value;
  __syncthreads();
  double total = 0;
  if (threadIdx.x == 0) {
    for (const double sum : warp_sums) total += sum;
  }
  return total;
}

// __grid_constant__ lets threads index the job where it is, rather than each copying it.
template <typename Kind>
__global__ void __launch_bounds__(kBlockThreads) run_job(const __grid_constant__ Kind job) {
  const int64_t block = blockIdx.x;
  const int thread = static_cast<int>(threadIdx.x);
  if constexpr (std::is_void_v<decltype(job.run(block, thread))>) {
    job.run(block, thread);
  } else {
    const double total = block_sum(job.run(block, thread));
    if (thread == 0) job.sums[block] = total;
  }
}

template <typename Kind>
cudaError_t launch_kind(const Kind& job, cudaStream_t stream) {
  static_assert(sizeof(Kind) <= 4096 && std::is_trivially_copyable_v<Kind>);
  // It would take 2^44 elements.
  if (job.blocks() > std::numeric_limits<int>::max()) return cudaErrorInvalidConfiguration;
  run_job<<<static_cast<unsigned>(job.blocks()), kBlockThreads, 0, stream>>>(job);
  return cudaGetLastError();
}

}  // namespace

cudaError_t launch(const Job& job, cudaStream_t stream) {
  return std::visit([stream](const auto& kind) { return launch_kind(kind, stream); }, job);
}

}  // namespace lockstep::internal::kernels::grid
