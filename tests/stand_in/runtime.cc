// Devices, streams and events, where libtorch looks for CUDA's.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>
#include <chrono>
#include <utility>

#include "lockstep/tests/stand_in/gpu.h"
#include "lockstep/tests/stand_in/tensors.h"

namespace lockstep::stand_in {
namespace {

struct Event {
  Clock clock;
  bool is_timed;
  std::chrono::steady_clock::time_point time = std::chrono::steady_clock::now();
  bool was_polled = false;
};

c10::Device gpu_device(int index) { return {c10::kCUDA, static_cast<c10::DeviceIndex>(index)}; }

int id_of(const c10::Stream& stream) { return static_cast<int>(stream.id()); }

// libtorch's calls on an event end by setting the thread's GPU again, which makes a context there.
void return_to_own_gpu() { Gpu::get()->enter(this_thread().gpu); }

class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return kGpuCount; }
  c10::Device getDevice() const override { return gpu_device(this_thread().gpu); }
  c10::Device exchangeDevice(c10::Device device) const override {
    return gpu_device(std::exchange(this_thread().gpu, device.index()));
  }
  void setDevice(c10::Device device) const override { exchangeDevice(device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override { exchangeDevice(device); }

  c10::Stream getStream(c10::Device device) const override {
    return make_stream(device, this_thread().stream);
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return make_stream(device, 0); }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool /*is_urgent*/) const override {
    static std::atomic<int> taken = 0;
    return make_stream(device, 1 + (taken++ % (kStreamCount - 1)));
  }
  c10::Stream exchangeStream(c10::Stream next) const override {
    return make_stream(next.device(), std::exchange(this_thread().stream, id_of(next)));
  }

  void record(void** event, const c10::Stream& stream, const c10::DeviceIndex /*gpu*/,
              const c10::EventFlag flag) const override {
    const Gpu::Handle gpu = Gpu::get();
    gpu->enter(stream.device_index());
    return_to_own_gpu();
    delete static_cast<Event*>(*event);
    *event = new Event{gpu->clock_of(id_of(stream)), flag == c10::EventFlag::BACKEND_DEFAULT};
  }
  void destroyEvent(void* event, const c10::DeviceIndex /*gpu*/) const noexcept override {
    if (event != nullptr) return_to_own_gpu();
    delete static_cast<Event*>(event);
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (event == nullptr) return;
    return_to_own_gpu();
    Gpu::get()->make_stream_wait(id_of(stream), static_cast<Event*>(event)->clock);
  }

  // The device is as far behind as it may be: an event passes only if the host asks again, which
  // makes that a wait.
  bool queryEvent(void* pointer) const override {
    if (pointer == nullptr) return true;
    auto& event = *static_cast<Event*>(pointer);
    const Gpu::Handle gpu = Gpu::get();
    if (std::exchange(event.was_polled, true)) gpu->make_host_wait(event.clock);
    return gpu->host_knows(event.clock);
  }
  void synchronizeEvent(void* event) const override {
    if (event != nullptr) Gpu::get()->make_host_wait(static_cast<Event*>(event)->clock);
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    const Gpu::Handle gpu = Gpu::get();
    gpu->make_host_wait(gpu->clock_of(id_of(stream)));
  }
  void synchronizeDevice(const c10::DeviceIndex index) const override {
    const Gpu::Handle gpu = Gpu::get();
    gpu->enter(index);
    gpu->make_host_wait(gpu->clock_of_all());
  }

  double elapsedTime(void* first, void* second, const c10::DeviceIndex /*gpu*/) const override {
    const auto time_of = [](const void* pointer) {
      const auto& event = *static_cast<const Event*>(pointer);
      TORCH_CHECK(event.is_timed && Gpu::get()->host_knows(event.clock),
                  "an event has a time only if it was made for that, and has passed");
      return event.time;
    };
    return std::chrono::duration<double, std::milli>(time_of(second) - time_of(first)).count();
  }

  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    Gpu::get()->record_stream(flip(data.get()), id_of(stream));
  }

 private:
  static c10::Stream make_stream(c10::Device device, int id) {
    return c10::Stream(c10::Stream::UNSAFE,
                       device.has_index() ? device : gpu_device(this_thread().gpu), id);
  }
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

}  // namespace
}  // namespace lockstep::stand_in

// libtorch looks the hooks up by this name.
namespace at {

struct CUDAHooks final : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs /*unused*/) {}

  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool supportsBFloat16ConvolutionWithCuDNNv8() const override { return true; }
  long versionCuDNN() const override { return 0; }
  double batchnormMinEpsilonCuDNN() const override { return 0; }

  DeviceIndex deviceCount() const override { return lockstep::stand_in::kGpuCount; }
  int getNumGPUs() const override { return deviceCount(); }
  DeviceIndex getCurrentDevice() const override {
    return static_cast<DeviceIndex>(lockstep::stand_in::this_thread().gpu);
  }
  bool hasPrimaryContext(DeviceIndex gpu) const override {
    return lockstep::stand_in::Gpu::get()->context() == gpu;
  }
  Device getDeviceFromPtr(void* /*data*/) const override {
    return {kCUDA, static_cast<DeviceIndex>(lockstep::stand_in::Gpu::get()->context().value())};
  }

  const Generator& getDefaultGenerator(DeviceIndex /*gpu*/) const override {
    return lockstep::stand_in::device_generator();
  }
  bool isPinnedPtr(const void* data) const override {
    return lockstep::stand_in::Gpu::get()->is_pinned(data);
  }
  Allocator* getPinnedMemoryAllocator() const override {
    return &lockstep::stand_in::pinned_allocator();
  }
  Allocator* getCUDADeviceAllocator() const override {
    return &lockstep::stand_in::device_allocator();
  }
};
REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at
