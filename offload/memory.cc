#include "lockstep/offload/memory.h"

#include <ATen/ops/empty.h>
#include <sys/mman.h>

#include <memory>

namespace lockstep::internal {

at::Tensor allocate(std::int64_t numel, at::ScalarType dtype, c10::Device device) {
  constexpr std::size_t kHugePage = 2 << 20;
  at::Tensor tensor = at::empty({numel}, at::dtype(dtype).device(device));
  if (!device.is_cpu()) return tensor;
  void* start = tensor.data_ptr();
  std::size_t bytes = tensor.nbytes();
  if (std::align(kHugePage, kHugePage, start, bytes) != nullptr) {
    madvise(start, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);  // Only advice: it may fail.
  }
  return tensor;
}

}  // namespace lockstep::internal
