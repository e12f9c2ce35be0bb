#pragma once

#include "lockstep/collectives/control/monitor.h"

namespace lockstep::internal {

// While it lives, an exception that nothing catches fails the monitor's world with its message,
// before the previous terminate handler ends the process.
class UncaughtExceptionRelay {
 public:
  explicit UncaughtExceptionRelay(Monitor& monitor);
  UncaughtExceptionRelay(const UncaughtExceptionRelay&) = delete;
  UncaughtExceptionRelay& operator=(const UncaughtExceptionRelay&) = delete;
  ~UncaughtExceptionRelay();

 private:
  Monitor& monitor_;
};

// "rank 2 failed: ...", for the exception being handled.
std::string describe_current_exception(int rank);

}  // namespace lockstep::internal
