// Lockstep's own calls into CUDA, in place of those in each absent.cc.

#include <cstdlib>

#include "lockstep/collectives/cuda/cuda.h"
#include "lockstep/offload/cuda/cuda_io.h"
#include "lockstep/tests/stand_in/gpu.h"

namespace lockstep::internal {
namespace {

using stand_in::Gpu;

void enter_current_gpu() { Gpu::get()->enter(stand_in::this_thread().gpu); }

}  // namespace

Gpus find_gpus() {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  if (visible != nullptr && *visible == '\0') return {.why_none = "CUDA_VISIBLE_DEVICES is empty"};
  return {.count = stand_in::kGpuCount};
}

std::string gpu_name(c10::Device /*device*/) { return "stand-in GPU"; }

int compute_capability(c10::Device /*device*/) {
  return std::getenv("LOCKSTEP_STAND_IN_AMPERE") != nullptr ? 80 : 90;
}

std::vector<std::string> describe_cuda() { return {"a stand-in for CUDA"}; }

bool is_capturing_cuda_graph() {
  enter_current_gpu();
  return false;
}

void launch_host_function(c10::Stream stream, void (*function)(void*), void* argument) {
  const Gpu::Handle gpu = Gpu::get();
  gpu->enter(stream.device_index());
  gpu->call_host(static_cast<int>(stream.id()), [=] { function(argument); });
}

std::optional<c10::Device> gpu_in_use() {
  const int gpu = Gpu::get()->context().value_or(stand_in::this_thread().gpu);
  return c10::Device(c10::kCUDA, static_cast<c10::DeviceIndex>(gpu));
}

void pin_pages(void* data, std::size_t bytes) {
  enter_current_gpu();
  Gpu::get()->add_pinned_memory({static_cast<char*>(data), bytes});
}

void unpin_pages(void* data) {
  enter_current_gpu();
  const Gpu::Handle gpu = Gpu::get();
  gpu->make_host_wait(gpu->clock_of_all());
  gpu->remove_pinned_memory(data, /*is_tracked=*/false);
}

std::string transfer_by_gds(IoCall /*call*/, const File& /*file*/, std::span<char> /*device_bytes*/,
                            std::int64_t /*offset*/) {
  return "the stand-in GPU has no cuFile";
}

}  // namespace lockstep::internal
