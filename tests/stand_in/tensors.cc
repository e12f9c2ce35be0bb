#include "lockstep/tests/stand_in/tensors.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/CachingHostAllocator.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/CachingDeviceAllocator.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "lockstep/tests/stand_in/gpu.h"

namespace lockstep::stand_in {
namespace {

// Aligned as libtorch's are, and full of NaN.
std::span<char> allocate_bytes(std::size_t size) {
  void* data = nullptr;
  TORCH_CHECK(posix_memalign(&data, 512, size) == 0, "out of memory");
  return {static_cast<char*>(std::memset(data, 0xff, size)), size};
}

class DeviceAllocator final : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(std::size_t size) override {
    const c10::Device device(c10::kCUDA, static_cast<c10::DeviceIndex>(this_thread().gpu));
    if (size == 0) return {nullptr, device};
    const std::span<char> bytes = allocate_bytes(size);
    const Gpu::Handle gpu = Gpu::get();
    gpu->enter(device.index());
    gpu->add_device_memory(bytes);
    return {flip(bytes.data()), bytes.data(), &release, device};
  }

  void copy_data(void* to, const void* from, std::size_t size) const override {
    std::memcpy(flip(to), flip(from), size);
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex /*gpu*/) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = Gpu::get()->allocated_bytes();
    stats.allocated_bytes[0].peak = counts().peak_bytes;
    return stats;
  }

  void resetPeakStats(c10::DeviceIndex /*gpu*/) override {
    const Gpu::Handle gpu = Gpu::get();
    gpu->counts().peak_bytes = gpu->allocated_bytes();
  }

  void recordStream(const c10::DataPtr& data, c10::Stream stream) override {
    Gpu::get()->record_stream(flip(data.get()), static_cast<int>(stream.id()));
  }

  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t /*pool*/) override {}
  void resetAccumulatedStats(c10::DeviceIndex /*gpu*/) override {}

 private:
  static void release(void* data) {
    Gpu::get()->remove_device_memory(data);
    std::free(data);
  }
};

class PinnedAllocator final : public at::HostAllocator {
 public:
  c10::DataPtr allocate(std::size_t size) override {
    const std::span<char> bytes = allocate_bytes(std::max<std::size_t>(size, 1));
    Gpu::get()->add_pinned_memory(bytes);
    return {bytes.data(), bytes.data(), &release, c10::kCPU};
  }

  void copy_data(void* to, const void* from, std::size_t size) const override {
    default_copy_data(to, from, size);
  }

  bool record_event(void* /*data*/, void* /*context*/, c10::Stream /*stream*/) override {
    return true;
  }
  void empty_cache() override {}
  at::HostStats get_stats() override { return {}; }
  void reset_accumulated_stats() override {}
  void reset_peak_stats() override {}

 private:
  static void release(void* data) {
    Gpu::get()->remove_pinned_memory(data, /*is_tracked=*/true);
    std::free(data);
  }
};

[[maybe_unused]] const bool kRegistered = [] {
  c10::SetAllocator(c10::kCUDA, &device_allocator());
  at::setHostAllocator(c10::kCUDA, static_cast<PinnedAllocator*>(&pinned_allocator()));
  return true;
}();

}  // namespace

c10::Allocator& device_allocator() {
  static auto* const allocator = new DeviceAllocator;
  return *allocator;
}

c10::Allocator& pinned_allocator() {
  static auto* const allocator = new PinnedAllocator;
  return *allocator;
}

at::Generator& device_generator() {
  static at::Generator generator = at::detail::createCPUGenerator();
  return generator;
}

std::span<char> bytes_of(const at::Tensor& tensor) {
  const void* data = tensor.const_data_ptr();
  return {tensor.is_cuda() ? flip(data) : static_cast<char*>(const_cast<void*>(data)),
          at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize())};
}

at::Tensor use(const at::Tensor& tensor, bool writes, std::string_view user) {
  if (!tensor.defined() || !tensor.is_cuda()) return tensor;
  if (tensor.numel() == 0) return at::empty(tensor.sizes(), tensor.dtype());
  if (writes) tensor.mutable_data_ptr();  // Ends copy-on-write.
  const std::span<char> bytes = bytes_of(tensor);
  Gpu::get()->use(bytes, writes, user);
  at::Tensor view = at::from_blob(bytes.data(), tensor.sizes(), tensor.strides(), tensor.dtype());
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

at::Tensor result_on_device(const at::Tensor& tensor, std::string_view user) {
  if (!tensor.defined()) return tensor;
  at::Tensor result = at::detail::empty_strided_generic(
      tensor.sizes(), tensor.strides(), &device_allocator(),
      c10::DispatchKeySet(c10::DispatchKey::CUDA), tensor.scalar_type());
  if (tensor.numel() > 0) {
    std::ranges::copy(bytes_of(tensor), bytes_of(use(result, /*writes=*/true, user)).begin());
  }
  return result;
}

}  // namespace lockstep::stand_in
