#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>
#include "lockstep/collectives/control/mutex.h"

namespace lockstep::internal {

// What one rank's streams did, and when its compute waited. It is off unless a Profiler is alive.
// Thread-safe.
class Timeline {
 public:
  // The other tracks are streams, by number.
  static constexpr int kWaits = -1;
  static constexpr int kSchedule = -2;  // A pipeline's actions.
  // Later ones are counted in the waiting time, but not kept.
  static constexpr std::size_t kMaxSpans = 200'000;

  // In seconds, from the Unix epoch.
  struct Interval {
    double begin = 0;
    double length = 0;
  };
  struct Span {
    int track;
    std::string label;
    Interval time;
  };

  // Runs from its creation, on the calling thread's clock or its current device stream.
  class Stopwatch {
   public:
    virtual ~Stopwatch() = default;
    virtual void stop() = 0;
    virtual bool has_ended() const = 0;
    // Waits for the device, unless it has ended.
    virtual Interval read() = 0;
  };
  using StartStopwatch = std::function<std::unique_ptr<Stopwatch>()>;

  // Records its own lifetime.
  class Scope {
   public:
    Scope(Timeline& timeline, int track, std::string_view label);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    Timeline& timeline_;
    int track_;
    std::string_view label_;
    std::unique_ptr<Stopwatch> stopwatch_;
  };

  // Without `traces`, only waits are timed, and only their total is kept.
  void start(StartStopwatch start_stopwatch, bool traces);
  void stop();
  bool is_on() const { return on_; }
  bool traces() const { return traces_; }

  // The total that neither call has returned yet. The second leaves out, for now, the waits that
  // the device has not got past.
  double take_waiting_seconds();
  double poll_waiting_seconds();
  std::vector<Span> spans();

 private:
  struct Unread {
    int track;
    std::string label;
    std::unique_ptr<Stopwatch> stopwatch;
  };

  void read_all_but(std::size_t latest) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  std::atomic<bool> on_ = false;
  std::atomic<bool> traces_ = false;
  Mutex mutex_;
  StartStopwatch start_stopwatch_ ABSL_GUARDED_BY(mutex_);
  std::deque<Unread> unread_ ABSL_GUARDED_BY(mutex_);
  std::vector<Span> spans_ ABSL_GUARDED_BY(mutex_);
  double waiting_seconds_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace lockstep::internal
