#include "lockstep/kernels/cuda/launcher.h"

#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include "lockstep/kernels/cuda/launch.h"

namespace lockstep::internal::kernels::grid {

const void* address_to_read(const at::Tensor& tensor) { return tensor.const_data_ptr(); }

void* address_to_write(const at::Tensor& tensor) { return tensor.mutable_data_ptr(); }

void launch(c10::Device device, const Job& job) {
  const c10::cuda::CUDAGuard guard(device);
  const cudaError_t status = enqueue(job, c10::cuda::getCurrentCUDAStream(device.index()));
  TORCH_CHECK(status != cudaErrorNoKernelImageForDevice, device,
              " is too old: Lockstep's kernels need compute capability 8.0 or more");
  TORCH_CHECK(status == cudaSuccess, "cannot launch a kernel on ", device, ": ",
              cudaGetErrorString(status));
}

}  // namespace lockstep::internal::kernels::grid
