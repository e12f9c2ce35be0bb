#include "lockstep/collectives/streams/device_streams.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <thread>
#include <utility>
#include <vector>

#include "lockstep/collectives/control/uncaught.h"

namespace lockstep::internal {
namespace {

constexpr auto kDrainPollInterval = std::chrono::microseconds(200);

struct DeviceEvent : EventState {
  explicit DeviceEvent(c10::Stream stream) : event(stream.device_type()) { event.record(stream); }
  c10::Event event;
};

class DeviceStreams final : public Streams {
 public:
  DeviceStreams(c10::Device device, Monitor& monitor)
      : device_(device), api_(device.type()), monitor_(monitor), compute_(api_.getStream(device)) {
    // High priority, so that a collective's few blocks do not queue behind a large matmul's.
    for (std::size_t i = 1; i < kStreamCount; ++i) {
      own_.push_back(api_.getStreamFromGlobalPool(device, /*isHighPriority=*/true));
    }
  }

  void run(Stream stream, const char* /*label*/, const Uses& /*uses*/, Task task) override {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const c10::StreamGuard on_stream(native(stream));
    if (stream == Stream::kCompute) {
      task();
      return;
    }
    // A transport that goes through the host does wait for other ranks.
    const Monitor::Waiting waiting(monitor_);
    try {
      task();
    } catch (...) {
      monitor_.fail_with_symptom(describe_current_exception(monitor_.rank()));
    }
    monitor_.check();
  }

  Event record(Stream stream) override { return std::make_shared<DeviceEvent>(native(stream)); }

  void wait(Stream stream, const Event& event, Edge /*edge*/) override {
    if (event) static_cast<const DeviceEvent&>(*event).event.block(native(stream));
  }

  void follow_caller() override {
    const c10::Stream current = api_.getStream(device_);
    if (current != compute_) DeviceEvent(std::exchange(compute_, current)).event.block(current);
  }

  // It polls, since a synchronising call would have no deadline.
  void drain() override {
    const Monitor::Waiting waiting(monitor_);
    const Deadline deadline = Clock::now() + monitor_.timeout();
    for (std::size_t i = 0; i < kStreamCount; ++i) {
      for (const DeviceEvent end(native(static_cast<Stream>(i))); !end.event.query();) {
        monitor_.check();
        if (Clock::now() > deadline) monitor_.raise_timeout("the device to finish its work");
        std::this_thread::sleep_for(kDrainPollInterval);
      }
    }
  }

 private:
  c10::Stream native(Stream stream) {
    if (stream != Stream::kCompute) return own_[static_cast<std::size_t>(stream) - 1];
    follow_caller();
    return compute_;
  }

  c10::Device device_;
  c10::impl::VirtualGuardImpl api_;
  Monitor& monitor_;
  c10::Stream compute_;
  std::vector<c10::Stream> own_;
};

}  // namespace

std::unique_ptr<Streams> make_device_streams(c10::Device device, Monitor& monitor) {
  return std::make_unique<DeviceStreams>(device, monitor);
}

}  // namespace lockstep::internal
