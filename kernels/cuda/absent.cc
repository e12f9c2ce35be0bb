// launcher.h in a build without CUDA.
#include "lockstep/kernels/cuda/launcher.h"

namespace lockstep::internal::kernels::grid {
namespace {

[[noreturn]] void refuse(c10::Device device) {
  TORCH_CHECK(false, "this build of Lockstep has no kernels for ", device, " (see --config=cuda)");
}

}  // namespace

const void* address_to_read(const at::Tensor& tensor) { refuse(tensor.device()); }
void* address_to_write(const at::Tensor& tensor) { refuse(tensor.device()); }
void launch(c10::Device device, const Job& /*job*/) { refuse(device); }

}  // namespace lockstep::internal::kernels::grid
