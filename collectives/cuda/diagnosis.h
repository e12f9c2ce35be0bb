#pragma once

#include <optional>
#include <string>
#include <vector>

#include "lockstep/collectives/cuda/cuda.h"

namespace lockstep::internal {

// What the CUDA runtime and the host say. Versions are as CUDA writes them: 13000 is 13.0.
struct CudaReport {
  int runtime_version = 0;
  int driver_version = 0;  // 0 if the driver's library cannot be loaded.
  bool has_device_files = false;
  std::optional<std::string> visible_devices{};  // CUDA_VISIBLE_DEVICES
  std::string error{};              // From counting GPUs, other than that there is none.
  std::vector<int> capabilities{};  // The major compute capability of each GPU.
};

Gpus diagnose(const CudaReport& report);

}  // namespace lockstep::internal
