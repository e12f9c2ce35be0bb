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

#include <c10/core/impl/LocalDispatchKeySet.h>
#include <string>
#include <utility>
#include "lockstep/collectives/control/channel.h"
#include "lockstep/collectives/control/monitor.h"
#include "lockstep/collectives/control/mutex.h"
#include "lockstep/collectives/control/sequencer.h"
#include "lockstep/collectives/control/uncaught.h"
#include "lockstep/collectives/launch/placement.h"
#include "lockstep/collectives/streams/streams.h"
#include "lockstep/collectives/transport/transport.h"

namespace lockstep::internal {

// Stands for any Runtime::Lock in annotations, since a process seldom has two runtimes and the
// analysis cannot tell that two expressions name the same one.
class ABSL_LOCKABLE RuntimeLockRole {};
inline RuntimeLockRole runtime_lock;

// Everything behind a World: one rank's connections, streams and sequencer.
class Runtime {
 public:
  // The tensor side, which depends on the device.
  struct Backend {
    c10::Device device = c10::kCPU;
    std::unique_ptr<Streams> streams;
    std::unique_ptr<Streams> host_streams;  // Null on a CPU.
    std::unique_ptr<Transport> transport;
    // Collective over `ranks`, which include this one. `purpose` tells two for the same ranks
    // apart.
    std::function<std::unique_ptr<Transport>(const std::vector<int>& ranks,
                                             const std::string& purpose)>
        make_transport;
    std::shared_ptr<void> store;  // Rank 0 serves it for as long as a transport may need it.
  };

  // Gives the runtime to one thread, moves that to the rank's GPU, and sets aside the caller's
  // modes: grad, inference, autocast and whatever intercepts operators. It may be nested.
  class ABSL_SCOPED_LOCKABLE Lock {
   public:
    explicit Lock(Runtime& runtime) ABSL_EXCLUSIVE_LOCK_FUNCTION(runtime_lock);
    Lock(const Lock&) = delete;
    Lock& operator=(const Lock&) = delete;
    ~Lock() ABSL_UNLOCK_FUNCTION() = default;

   private:
    std::scoped_lock<std::recursive_mutex> lock_;
    c10::impl::ForceDispatchKeyGuard plain_dispatch_{
        c10::default_included_set, c10::impl::tls_local_dispatch_key_set().excluded_};
    c10::OptionalDeviceGuard on_own_gpu_;
    c10::InferenceMode normal_tensors_{false};
    c10::AutoGradMode no_grad_{false};
    c10::impl::ExcludeDispatchKeyGuard no_autocast_{c10::autocast_dispatch_keyset};
  };

  // `address` is where this rank listens.
  Runtime(Placement placement, std::string address, Trees trees, std::chrono::milliseconds timeout);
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
  [[nodiscard]] Lock enter() ABSL_EXCLUSIVE_LOCK_FUNCTION(runtime_lock);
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
  // Threads on the host. On a CPU, these are the same.
  Streams& host_streams() const {
    return backend_.host_streams ? *backend_.host_streams : streams();
  }
  Transport& transport() const { return *backend_.transport; }

  // A transport among some ranks, this one included, numbered as they are listed. The first call
  // for them is collective over them.
  Transport& group(const std::vector<int>& ranks);
  // The same, with a communicator of its own for each `purpose`, which has a stream of its own.
  Transport& group_for(const std::string& purpose, const std::vector<int>& ranks);

  // Collective over the world. Each rank lists the part that it belongs to.
  TreeLinks connect_part(const std::vector<int>& ranks);

  // Starts a collective on `operands`, after everything computed so far. Keep them until
  // finish() has been given the event.
  using Collective = std::function<void(Stream)>;
  Event start(const char* label, at::TensorList operands, Collective collective,
              Stream stream = Stream::kReduce) const;
  void finish(const Event& event) const;
  void communicate(const char* label, at::TensorList operands, Collective collective) const {
    finish(start(label, operands, std::move(collective)));
  }

 private:
  void leave_together();
  void abort_transport();

  Placement placement_;
  std::string address_;
  const int exceptions_at_start_ = std::uncaught_exceptions();
  std::recursive_mutex mutex_;
  std::atomic<std::thread::id> training_thread_ = std::this_thread::get_id();
  Monitor monitor_;
  UncaughtExceptionRelay relay_{monitor_};
  Timeline timeline_;
  Channel channel_;
  Backend backend_;
  Mutex transports_mutex_;  // The monitor's thread aborts them.
  std::map<std::pair<std::vector<int>, std::string>, std::unique_ptr<Transport>> groups_
      ABSL_GUARDED_BY(transports_mutex_);
  bool aborted_ ABSL_GUARDED_BY(transports_mutex_) = false;
  Sequencer sequencer_{channel_, monitor_, [this] { streams().drain(); }};
};

}  // namespace lockstep::internal
