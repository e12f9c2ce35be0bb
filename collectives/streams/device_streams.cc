#include "lockstep/collectives/streams/device_streams.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <atomic>
#include <deque>
#include <memory>
#include <thread>
#include <utility>
#include <vector>

#include "lockstep/collectives/control/mutex.h"
#include "lockstep/collectives/control/uncaught.h"
#include "lockstep/collectives/cuda/cuda.h"

namespace lockstep::internal {
namespace {

constexpr auto kDrainPollInterval = std::chrono::microseconds(200);

struct DeviceEvent : EventState {
  explicit DeviceEvent(c10::Stream stream) : event(stream.device_type()) { event.record(stream); }
  c10::Event event;
};

// Work for CUDA's own thread. That thread must not call CUDA, as freeing what the work holds might,
// so the streams keep the work and drop it afterwards.
class HostCall {
 public:
  explicit HostCall(Streams::Task work) : work_(std::move(work)) {}

  // `share` is a std::shared_ptr<HostCall> on the heap, and is deleted.
  static void run(void* share) {
    const std::unique_ptr<std::shared_ptr<HostCall>> owned(
        static_cast<std::shared_ptr<HostCall>*>(share));
    HostCall& call = **owned;
    const MutexLock lock(call.mutex_);
    if (call.work_) call.work_();
    call.has_run_ = true;
  }

  bool has_run() const { return has_run_; }

  // If the work has not begun, it never will.
  Streams::Task take_work() {
    const MutexLock lock(mutex_);
    return std::exchange(work_, nullptr);
  }

 private:
  Mutex mutex_;
  Streams::Task work_ ABSL_GUARDED_BY(mutex_);
  std::atomic<bool> has_run_ = false;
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

  DeviceStreams(const DeviceStreams&) = delete;
  DeviceStreams& operator=(const DeviceStreams&) = delete;
  ~DeviceStreams() override {
    // Freeing pinned memory waits for the device, and so for every call: none may still be wanted.
    std::vector<Task> cancelled;
    for (const auto& call : host_calls_) cancelled.push_back(call->take_work());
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
    run_or_fail(task);
    if (!monitor_.failed()) return;
    // The exception will free memory that the streams still use, and skip the waits for them.
    for (const c10::Stream& side : own_) DeviceEvent(side).event.block(compute_);
    monitor_.check();
  }

  void call_host(Stream stream, Task work) override {
    drop_finished_host_calls();
    host_calls_.push_back(std::make_shared<HostCall>([this, work = std::move(work)] {
      const at::AutoDispatchBelowADInplaceOrView below_autograd;
      if (!monitor_.failed()) run_or_fail(work);
    }));
    launch_host_function(native(stream), &HostCall::run, new std::shared_ptr(host_calls_.back()));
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
    drop_finished_host_calls();
    monitor_.check();
  }

 private:
  void run_or_fail(const Task& task) {
    try {
      task();
    } catch (...) {
      monitor_.fail_with_symptom(describe_current_exception(monitor_.rank()));
    }
  }

  void drop_finished_host_calls() {
    for (; !host_calls_.empty() && host_calls_.front()->has_run(); host_calls_.pop_front()) {
      host_calls_.front()->take_work();
    }
  }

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
  std::deque<std::shared_ptr<HostCall>> host_calls_;
};

}  // namespace

std::unique_ptr<Streams> make_device_streams(c10::Device device, Monitor& monitor) {
  return std::make_unique<DeviceStreams>(device, monitor);
}

}  // namespace lockstep::internal
