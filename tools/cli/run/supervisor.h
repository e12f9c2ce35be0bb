#pragma once

#include <sys/types.h>

#include <span>
#include <string>

#include "absl/time/time.h"
#include "lockstep/tools/cli/run/process_tree.h"
#include "lockstep/tools/cli/run/progress_watch.h"
#include "lockstep/tools/cli/run/signals.h"

namespace lockstep::internal::cli {

struct Outcome {
  int exit_code = 0;         // As a shell reports it: 128 + N for signal N.
  std::string explanation;   // Empty if it ended by itself, with success.
  int ranks_killed = 0;      // By a signal that the launcher did not send.
  bool interrupted = false;  // A signal asked the launcher to stop.
};

// Passes signals on until every rank has ended. When one fails, the others get a moment to report
// their own errors, and then SIGTERM. Any request to stop is followed by SIGKILL at a second
// Ctrl-C, or after the first period of `kill_after` in which no rank makes progress.
Outcome supervise(ProcessTree& tree, std::span<const pid_t> ranks, int first_rank,
                  const SignalQueue& signals, ProgressWatch& progress, absl::Duration kill_after);

}  // namespace lockstep::internal::cli
