#include "lockstep/collectives/control/progress.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <atomic>
#include <chrono>
#include <cstdlib>

namespace lockstep::internal {

void report_progress() {
  using Clock = std::chrono::steady_clock;
  constexpr std::chrono::milliseconds kInterval{100};
  static const int file = [] {
    const char* path = std::getenv(kProgressVariable);
    return path == nullptr ? -1 : open(path, O_WRONLY | O_NONBLOCK | O_CLOEXEC);
  }();
  static std::atomic<Clock::time_point> due;
  if (file < 0 || Clock::now() < due.load()) return;
  due = Clock::now() + kInterval;
  futimens(file, nullptr);
}

}  // namespace lockstep::internal
