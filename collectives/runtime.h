#pragma once

#include <c10/core/Device.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "lockstep/collectives/control/channel.h"
#include "lockstep/collectives/control/monitor.h"
#include "lockstep/collectives/control/sequencer.h"
#include "lockstep/collectives/control/uncaught.h"
#include "lockstep/collectives/launch/placement.h"
#include "lockstep/collectives/streams/streams.h"
#include "lockstep/collectives/transport/transport.h"
#include "lockstep/collectives/unobserved.h"

namespace lockstep::internal {

// Everything behind a World: one rank's connections, streams and sequencer.
class Runtime {
 public:
  // The tensor side, which depends on the device.
  struct Backend {
    c10::Device device = c10::kCPU;
    std::unique_ptr<Streams> streams;
    std::unique_ptr<Transport> transport;
    // Collective over `ranks`, which are ascending and include this one.
    std::function<std::unique_ptr<Transport>(const std::vector<int>& ranks)> make_transport;
    std::shared_ptr<void> store;  // Rank 0 serves it for as long as a transport may need it.
  };

  // Holds the runtime for one thread, moves that to the rank's GPU, and sets aside the caller's
  // grad, inference and autocast modes.
  class Lock {
   public:
    explicit Lock(Runtime& runtime);

   private:
    std::scoped_lock<std::recursive_mutex> lock_;
    Unobserved unobserved_;
    c10::OptionalDeviceGuard on_own_gpu_;
    c10::InferenceMode normal_tensors_{false};
    c10::AutoGradMode no_grad_{false};
    c10::impl::ExcludeDispatchKeyGuard no_autocast_{c10::autocast_dispatch_keyset};
  };

  Runtime(Placement placement, Trees trees, std::chrono::milliseconds timeout);
  Runtime(const Runtime&) = delete;
  Runtime& operator=(const Runtime&) = delete;
  // Serves until every rank has got here. If an exception is on its way, fails the world instead.
  ~Runtime();

  // Completes the runtime. It comes second so that the monitor already watches over its set-up.
  void attach(Backend backend);

  // Throws if the world has failed, or if this thread cannot use it now. Needs a Lock.
  void check() const;
  // For collective calls of the public API: checks, and makes the caller the thread that trains,
  // with the rank's GPU as its current one.
  [[nodiscard]] Lock enter();
  bool on_training_thread() const { return training_thread_ == std::this_thread::get_id(); }

  const Placement& placement() const { return placement_; }
  int rank() const { return placement_.rank; }
  int size() const { return placement_.size; }
  c10::Device device() const { return backend_.device; }
  Monitor& monitor() { return monitor_; }
  Timeline& timeline() { return timeline_; }

  // These need a Lock.
  Channel& channel() { return channel_; }
  Sequencer& sequencer() { return sequencer_; }
  Streams& streams() const { return *backend_.streams; }
  Transport& transport() const { return *backend_.transport; }

  // A transport among some ranks, this one included. The first call for them is collective over
  // them.
  Transport& group(const std::vector<int>& ranks);

  // The model whose ShardedModel::backward is running. Its loss may reach other models too.
  std::optional<ParticipantId>& weighted_caller() { return weighted_caller_; }

  // Starts a meeting's collective on `tensor`, after everything computed so far. Hold the tensor
  // until finish() has been given the event.
  using Collective = std::function<void(Stream)>;
  Event start(const char* label, const at::Tensor& tensor, Collective collective) const;
  void finish(const Event& event) const;
  void communicate(const char* label, const at::Tensor& tensor, Collective collective) const {
    finish(start(label, tensor, std::move(collective)));
  }

 private:
  void leave_together();
  void abort_transport();

  Placement placement_;
  const int exceptions_at_start_ = std::uncaught_exceptions();
  std::recursive_mutex mutex_;
  std::atomic<std::thread::id> training_thread_ = std::this_thread::get_id();
  Monitor monitor_;
  UncaughtExceptionRelay relay_{monitor_};
  Timeline timeline_;
  Channel channel_;
  Backend backend_;
  std::mutex transports_mutex_;  // The monitor's thread aborts them.
  std::map<std::vector<int>, std::unique_ptr<Transport>> groups_;
  bool aborted_ = false;
  Sequencer sequencer_{channel_, monitor_};
  std::optional<ParticipantId> weighted_caller_;
};

}  // namespace lockstep::internal
