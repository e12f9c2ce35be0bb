#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <exception>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include <optional>
#include "absl/functional/function_ref.h"
#include "lockstep/collectives/control/monitor.h"
#include "lockstep/collectives/control/mutex.h"
#include "lockstep/collectives/cuda/communicator.h"

namespace lockstep::internal {

// Owns a communicator, and gives every call on it a deadline. An error or a time-out fails the
// monitor. Once the monitor has failed, for whatever reason, the communicator is aborted, which
// frees a thread that waits for the GPU. It stands in for c10d's watchdog, which ends the process.
class Watchdog {
 public:
  // Connects, or throws a WorldError.
  Watchdog(std::shared_ptr<Communicator> communicator, std::chrono::milliseconds timeout,
           Monitor& monitor);
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  // Shuts down together with the other ranks, or alone after a failure.
  ~Watchdog();

  // Makes one call that enqueues a collective on `tensor`, and watches it until it has ended.
  void run(const char* name, const at::Tensor& tensor, absl::FunctionRef<void(Communicator&)> call);

  // Returns at once. Safe from any thread.
  void abort() { stop(State::kAborting); }

 private:
  enum class State : std::uint8_t { kWatching, kShuttingDown, kAborting };
  struct Pending {
    const char* name;
    std::size_t bytes;
    Deadline deadline;
    Communicator::Marker has_ended{};  // Null while the host is still inside the call.
  };

  void stop(State state);
  void watch();
  void inspect();
  void complete(const char* name, void (Communicator::*call)());
  void abort_communicator();
  void report_error(const std::string& place, const std::exception& error);
  void report_timeout(const std::string& place);

  const std::shared_ptr<Communicator> communicator_;
  const std::chrono::milliseconds timeout_;
  Monitor& monitor_;
  const int exceptions_at_start_ = std::uncaught_exceptions();

  Mutex state_mutex_;
  std::condition_variable state_changed_;
  std::atomic<State> state_ = State::kWatching;

  std::timed_mutex call_mutex_;
  Mutex pending_mutex_;
  std::deque<Pending> pending_ ABSL_GUARDED_BY(pending_mutex_);
  // run() destroys these. Destroying a CUDA event can block, and the thread must stay free.
  std::vector<Communicator::Marker> retired_ ABSL_GUARDED_BY(pending_mutex_);

  std::optional<Monitor::Waiting> waiting_;  // The thread's.
  std::thread thread_;
};

}  // namespace lockstep::internal
