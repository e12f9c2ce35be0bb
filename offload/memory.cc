#include "lockstep/offload/memory.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/DeviceGuard.h>
#include <sys/mman.h>

#include <memory>

#include <algorithm>
#include <fstream>
#include <limits>
#include <string>
#include "lockstep/collectives/error.h"
#include "lockstep/offload/cuda/cuda_io.h"

namespace lockstep::internal {
namespace {

std::optional<std::int64_t> number_after(const std::string& label, const char* path) {
  std::ifstream file(path);
  std::int64_t number = 0;
  for (std::string word; file >> word;) {
    if (word == label && file >> number) return number;
  }
  return std::nullopt;
}

// Linux grants more than this, and kills a process that then uses it.
std::int64_t usable_host_bytes() {
  const std::optional<std::int64_t> kibibytes = number_after("MemAvailable:", "/proc/meminfo");
  const std::int64_t available =
      kibibytes ? *kibibytes << 10 : std::numeric_limits<std::int64_t>::max();
  std::int64_t limit = 0;
  if (!(std::ifstream("/sys/fs/cgroup/memory.max") >> limit)) return available;
  for (const char* kind : {"anon", "shmem"})
    limit -= number_after(kind, "/sys/fs/cgroup/memory.stat").value_or(0);
  return std::min(available, limit);
}

}  // namespace

at::Tensor allocate(std::int64_t numel, at::ScalarType dtype, c10::Device device) {
  const std::size_t bytes = numel * c10::elementSize(dtype);
  if (!device.is_cpu() || bytes < 16 * kPageBytes) {
    return at::empty({numel}, at::dtype(dtype).device(device));
  }
  return allocate_pinned(numel, dtype, std::nullopt);
}

bool has_room(std::int64_t bytes, c10::Device device, int processes) {
  if (device.is_cpu() && bytes * processes > usable_host_bytes()) return false;
  try {
    allocate(bytes, at::kByte, device);
  } catch (const c10::Error&) {
    return false;
  }
  return true;
}

at::Tensor allocate_pinned(std::int64_t numel, at::ScalarType dtype,
                           std::optional<c10::Device> gpu) {
  const std::size_t bytes = numel * c10::elementSize(dtype);
  if (bytes == 0) return at::empty({0}, dtype);
  std::shared_ptr<void> pages(map_pages(bytes), [bytes](void* data) { unmap_pages(data, bytes); });
  // Any thread may allocate or free it, and each starts on GPU 0.
  if (gpu) {
    const c10::DeviceGuard guard(*gpu);
    pin_pages(pages.get(), bytes);
  }
  const auto release = [pages, gpu](void* data) {
    if (!gpu) return;
    const c10::DeviceGuard guard(*gpu);
    unpin_pages(data);
  };
  return at::from_blob(pages.get(), {numel}, release, at::dtype(dtype));
}

std::span<char> memory_of(const at::Tensor& tensor) {
  return {static_cast<char*>(tensor.data_ptr()), tensor.nbytes()};
}

at::Tensor as_bytes(const at::Tensor& tensor) {
  return tensor.as_strided({tensor.numel()}, {1}).view(at::kByte);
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
