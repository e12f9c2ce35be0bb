#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "lockstep/collectives/control/mutex.h"
#include "lockstep/collectives/network/tree.h"

namespace lockstep::internal {

// Knows whether the world has failed, and why. Its thread exchanges heartbeats with this rank's
// neighbours in the tree and passes news of a failure on, so the news travels even through ranks
// that are busy. It decides nothing else, so it cannot change a result. Thread-safe.
//
// The first reason that a rank learns of is the one it keeps.
class Monitor {
 public:
  Monitor(int rank, TreeLinks links, std::chrono::milliseconds timeout);
  Monitor(const Monitor&) = delete;
  Monitor& operator=(const Monitor&) = delete;
  // Tells the neighbours that this rank leaves on purpose, or why it failed.
  ~Monitor();

  int rank() const { return rank_; }
  std::chrono::milliseconds timeout() const { return timeout_; }

  bool failed() const { return failed_.load(std::memory_order_acquire); }
  // Throws a WorldError if the world has failed.
  void check() const {
    if (failed()) throw_failure();
  }
  // The reason for a failure that has not been thrown on this rank, if there is one.
  std::optional<std::string> unreported_failure() const;
  void mark_reported() const { reported_ = true; }
  // Readable once the world has failed.
  int failure_fd() const { return failure_fd_.get(); }

  // Fails the world, and tells the other ranks before it returns.
  void fail(const std::string& reason);
  [[noreturn]] void raise(const std::string& reason);
  // Fails this rank now, but leaves a moment in which fail() can give the others a better reason.
  void fail_provisionally(const std::string& reason);
  // For what may be the symptom of another rank's failure: waits briefly to hear of the cause.
  void fail_with_symptom(const std::string& symptom);
  // Asks every rank whether it is the one that the others wait for, and fails with the answers.
  void fail_with_suspects(std::string reason);
  [[noreturn]] void raise_timeout(const std::string& waiting_for);

  // `wake` must end a wait that does not watch failure_fd(). It runs once, on the thread that
  // learns of the failure, until stop_waking() has returned.
  void on_failure(std::function<void()> wake);
  void stop_waking();

  // Adds to the short history that errors show.
  void note(std::string operation);

  // While it lives, what this thread throws will not reach the user, as in a destructor, and so
  // does
  // not count as reported.
  class Unheard {
   public:
    Unheard() { ++depth; }
    Unheard(const Unheard&) = delete;
    Unheard& operator=(const Unheard&) = delete;
    ~Unheard() { --depth; }

   private:
    friend class Monitor;
    static inline thread_local int depth = 0;
  };

  // Marks the time in which this rank waits for others, and so is not the one holding them up.
  class Waiting {
   public:
    explicit Waiting(Monitor& monitor) : monitor_(monitor) { ++monitor_.waiting_; }
    Waiting(const Waiting&) = delete;
    Waiting& operator=(const Waiting&) = delete;
    ~Waiting() { --monitor_.waiting_; }

   private:
    Monitor& monitor_;
  };

 private:
  enum class Signal : std::uint8_t { kHeartbeat, kGoodbye, kFailure, kProbe, kSuspect };
  struct Neighbour {
    Link link;
    bool open = true;
    Clock::duration silence{};
  };

  void watch();
  void listen_to(Neighbour& neighbour);
  void tick(Clock::duration elapsed);
  void record_failure(const std::string& reason, const Neighbour* source, bool provisional);
  void wait_for_failure(Clock::duration patience);
  [[noreturn]] void throw_failure() const;

  void spread(Signal signal, const std::string& text, const Neighbour* source = nullptr)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void start_probe(const Neighbour* source) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void add_suspect(const std::string& text, const Neighbour* source = nullptr)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void publish_provisional() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const int rank_;
  const std::chrono::milliseconds timeout_;
  FileDescriptor failure_fd_;
  FileDescriptor stop_fd_;
  std::vector<Neighbour> neighbours_;
  std::atomic<bool> failed_ = false;
  mutable std::atomic<bool> reported_ = false;
  std::atomic<int> waiting_ = 0;

  mutable Mutex mutex_;
  std::condition_variable failure_recorded_;
  std::string reason_ ABSL_GUARDED_BY(mutex_);
  std::optional<Deadline> provisional_until_ ABSL_GUARDED_BY(mutex_);
  bool probing_ ABSL_GUARDED_BY(mutex_) = false;
  std::set<std::string> suspects_ ABSL_GUARDED_BY(mutex_);
  std::deque<std::string> history_ ABSL_GUARDED_BY(mutex_);

  Mutex wakers_mutex_;
  std::vector<std::function<void()>> wakers_ ABSL_GUARDED_BY(wakers_mutex_);

  std::thread thread_;
};

// "10s", "500ms".
std::string describe(std::chrono::milliseconds duration);

}  // namespace lockstep::internal
