#include <c10/cuda/CUDAFunctions.h>
#include <cuda_runtime_api.h>

#include "absl/strings/str_cat.h"
#include "lockstep/collectives/error.h"
#include "lockstep/offload/cuda/cuda_io.h"

namespace lockstep::internal {

bool pin_pages(void* data, std::size_t bytes) {
  if (c10::cuda::device_count() == 0) return false;
  const cudaError_t status = cudaHostRegister(data, bytes, cudaHostRegisterPortable);
  if (status == cudaSuccess) return true;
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
