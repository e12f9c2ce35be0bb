// Lockstep's CUDA kernels on the stand-in, from their own source.
#include "lockstep/kernels/cuda/launcher.h"

#include <variant>

#include "lockstep/tests/stand_in/cuda_language.h"
#include "lockstep/tests/stand_in/gpu.h"
#include "lockstep/tests/stand_in/tensors.h"

// After the language that it is written in.
#include "lockstep/kernels/cuda/kernel.cuh"

namespace lockstep::internal::kernels::grid {
namespace {

using stand_in::Gpu;

void* address_of(const at::Tensor& tensor, bool writes) {
  TORCH_CHECK(tensor.is_cuda(), "a kernel was given a tensor on ", tensor.device());
  if (tensor.numel() == 0) return nullptr;
  const Gpu::Handle gpu = Gpu::get();
  gpu->begin_work();
  return stand_in::use(tensor, writes, "a kernel").data_ptr();
}

}  // namespace

const void* address_to_read(const at::Tensor& tensor) { return address_of(tensor, false); }
void* address_to_write(const at::Tensor& tensor) { return address_of(tensor, true); }

void launch(c10::Device device, const Job& any_job) {
  const Gpu::Handle gpu = Gpu::get();
  gpu->enter(device.index());
  gpu->launch();
  std::visit(
      [](const auto& job) {
        stand_in::run_grid(job.blocks(), kBlockThreads, [&] { run_job(job); });
      },
      any_job);
}

}  // namespace lockstep::internal::kernels::grid
