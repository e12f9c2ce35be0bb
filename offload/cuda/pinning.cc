#include <c10/cuda/CUDAFunctions.h>
#include <cuda_runtime_api.h>

#include "absl/strings/str_cat.h"
#include "lockstep/collectives/error.h"
#include "lockstep/offload/cuda/cuda_io.h"

namespace lockstep::internal {

std::optional<c10::Device> gpu_in_use() {
  if (c10::cuda::device_count() == 0) return std::nullopt;
  const auto with_context = c10::cuda::getDeviceIndexWithPrimaryContext();
  return c10::Device(c10::kCUDA, with_context.value_or(c10::cuda::current_device()));
}

void pin_pages(void* data, std::size_t bytes) {
  const cudaError_t status = cudaHostRegister(data, bytes, cudaHostRegisterPortable);
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next kernel launch would report it.
  throw Error(
      absl::StrCat("cannot pin ", bytes, " bytes of host memory: ", cudaGetErrorString(status)));
}

void unpin_pages(void* data) {
  // libtorch does not track this memory, so a copy may still be on its way.
  cudaDeviceSynchronize();
  if (cudaHostUnregister(data) != cudaSuccess) cudaGetLastError();
}

}  // namespace lockstep::internal
