// The only code that nvcc compiles. It includes no libtorch.
#include <limits>
#include <type_traits>

#include "lockstep/kernels/cuda/kernel.cuh"
#include "lockstep/kernels/cuda/launch.h"

namespace lockstep::internal::kernels::grid {
namespace {

template <typename Kind>
cudaError_t launch_kind(const Kind& job, cudaStream_t stream) {
  static_assert(sizeof(Kind) <= 4096 && std::is_trivially_copyable_v<Kind>);
  // It would take 2^44 elements.
  if (job.blocks() > std::numeric_limits<int>::max()) return cudaErrorInvalidConfiguration;
  run_job<<<static_cast<unsigned>(job.blocks()), kBlockThreads, 0, stream>>>(job);
  return cudaGetLastError();
}

}  // namespace

cudaError_t enqueue(const Job& job, cudaStream_t stream) {
  return std::visit([stream](const auto& kind) { return launch_kind(kind, stream); }, job);
}

}  // namespace lockstep::internal::kernels::grid
