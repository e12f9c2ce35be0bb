#pragma once

#include <sys/types.h>

#include <csignal>
#include <optional>
#include <string>

#include "absl/time/time.h"

namespace lockstep::internal::cli {

// Such as "SIGTERM".
std::string signal_name(int signal);

// Whether the signal asks a job to end.
bool is_stop_request(int signal);

// From its construction to the end of the process, queues the signals that a launcher acts on or
// passes on, and SIGPIPE does nothing. Create it before any thread.
class SignalQueue {
 public:
  SignalQueue();

  struct Signal {
    int number;
    pid_t sender;  // For SIGCHLD, the first child that ended since the last one.
  };

  // Returns nothing if the time passes first, or if this process was stopped and continued.
  std::optional<Signal> wait(absl::Duration limit) const;

 private:
  sigset_t queued_;
};

}  // namespace lockstep::internal::cli
