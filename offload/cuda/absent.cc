#include "lockstep/offload/cuda/cuda_io.h"

namespace lockstep::internal {

std::optional<c10::Device> gpu_in_use() { return std::nullopt; }

void pin_pages(void* /*data*/, std::size_t /*bytes*/) {}

void unpin_pages(void* /*data*/) {}

std::string transfer_by_gds(IoCall /*call*/, const File& /*file*/, std::span<char> /*device_bytes*/,
                            std::int64_t /*offset*/) {
  return "this build has no CUDA";
}

}  // namespace lockstep::internal
