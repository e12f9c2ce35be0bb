// A mutex that Clang's -Wthread-safety follows. Abseil's is prebuilt, and so hidden from TSan.

#pragma once

#include <chrono>
#include <condition_variable>
#include <mutex>

#include "absl/base/thread_annotations.h"

namespace lockstep::internal {

class ABSL_LOCKABLE Mutex {
 private:
  friend class MutexLock;
  std::mutex native_;
};

class ABSL_SCOPED_LOCKABLE MutexLock {
 public:
  explicit MutexLock(Mutex& mutex) ABSL_EXCLUSIVE_LOCK_FUNCTION(mutex) : lock_(mutex.native_) {}
  MutexLock(const MutexLock&) = delete;
  MutexLock& operator=(const MutexLock&) = delete;
  ~MutexLock() ABSL_UNLOCK_FUNCTION() = default;

  void unlock() ABSL_UNLOCK_FUNCTION() { lock_.unlock(); }
  void lock() ABSL_EXCLUSIVE_LOCK_FUNCTION() { lock_.lock(); }

  // Call these in a loop: the analysis does not see a lock from inside a predicate.
  void wait(std::condition_variable& condition) { condition.wait(lock_); }
  // Returns false once the deadline has passed.
  bool wait_until(std::condition_variable& condition,
                  std::chrono::steady_clock::time_point deadline) {
    return condition.wait_until(lock_, deadline) == std::cv_status::no_timeout;
  }

 private:
  std::unique_lock<std::mutex> lock_;
};

}  // namespace lockstep::internal
