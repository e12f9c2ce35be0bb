#include "lockstep/offload/memory.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <sys/mman.h>

#include "lockstep/collectives/error.h"

namespace lockstep::internal {

at::Tensor allocate(std::int64_t numel, at::ScalarType dtype, c10::Device device) {
  const std::size_t bytes = numel * c10::elementSize(dtype);
  if (!device.is_cpu() || bytes < 16 * kPageBytes) {
    return at::empty({numel}, at::dtype(dtype).device(device));
  }
  return at::from_blob(
      map_pages(bytes), {numel}, [bytes](void* data) { unmap_pages(data, bytes); },
      at::dtype(dtype));
}

void* map_pages(std::size_t bytes) {
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED)
    throw Error(c10::str("out of host memory: cannot allocate ", bytes, " bytes"));
  madvise(data, bytes, MADV_HUGEPAGE);  // Only advice: it may fail.
  return data;
}

void unmap_pages(void* data, std::size_t bytes) { munmap(data, bytes); }

}  // namespace lockstep::internal
