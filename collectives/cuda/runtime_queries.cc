// What cuda.h asks of the CUDA runtime.
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAGuard.h>
#include <cuda_runtime_api.h>
#include <unistd.h>

#include <cstdlib>
#include <torch/csrc/distributed/c10d/NCCLUtils.hpp>

#include "lockstep/collectives/cuda/cuda.h"
#include "lockstep/collectives/cuda/diagnosis.h"

namespace lockstep::internal {
namespace {

cudaDeviceProp properties_of(c10::Device device) {
  cudaDeviceProp gpu{};
  C10_CUDA_CHECK(cudaGetDeviceProperties(&gpu, device.index()));
  return gpu;
}

}  // namespace

// c10::cuda::device_count() answers 0 whatever the reason. None of these calls makes a context.
Gpus find_gpus() {
  CudaReport report{.runtime_version = CUDART_VERSION,
                    .has_device_files = access("/dev/nvidiactl", F_OK) == 0};
  if (const char* visible = std::getenv("CUDA_VISIBLE_DEVICES")) report.visible_devices = visible;
  int count = 0;
  cudaError_t status = cudaDriverGetVersion(&report.driver_version);
  if (status == cudaSuccess) status = cudaGetDeviceCount(&count);
  for (int gpu = 0; status == cudaSuccess && gpu < count; ++gpu) {
    status = cudaDeviceGetAttribute(&report.capabilities.emplace_back(),
                                    cudaDevAttrComputeCapabilityMajor, gpu);
  }
  if (status != cudaSuccess) {
    cudaGetLastError();  // Clears it.
    report.capabilities.clear();
    if (status != cudaErrorNoDevice) report.error = cudaGetErrorString(status);
  }
  return diagnose(report);
}

std::string gpu_name(c10::Device device) { return properties_of(device).name; }

int compute_capability(c10::Device device) {
  const cudaDeviceProp gpu = properties_of(device);
  return (10 * gpu.major) + gpu.minor;
}

std::vector<std::string> describe_cuda() {
  int runtime = 0;
  int driver = 0;
  cudaRuntimeGetVersion(&runtime);
  cudaDriverGetVersion(&driver);
  const auto dotted = [](int version) {
    return c10::str(version / 1000, ".", version % 1000 / 10);
  };
  std::vector<std::string> lines{
      c10::str("CUDA ", dotted(runtime > 0 ? runtime : CUDART_VERSION), ", ",
               driver > 0 ? "a driver for " + dotted(driver) : "no driver", ", NCCL ",
               c10d::getNcclVersion())};
  cudaDeviceProp gpu{};
  for (int i = 0; cudaGetDeviceProperties(&gpu, i) == cudaSuccess; ++i) {
    lines.push_back(c10::str("GPU ", i, ": ", gpu.name, ", ", gpu.totalGlobalMem >> 20,
                             " MiB, compute capability ", gpu.major, ".", gpu.minor));
  }
  cudaGetLastError();  // Clears it.
  return lines;
}

bool is_capturing_cuda_graph() {
  return c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None;
}

void launch_host_function(c10::Stream stream, void (*function)(void*), void* argument) {
  const c10::cuda::CUDAGuard guard(stream.device());
  C10_CUDA_CHECK(cudaLaunchHostFunc(c10::cuda::CUDAStream(stream), function, argument));
}

}  // namespace lockstep::internal
