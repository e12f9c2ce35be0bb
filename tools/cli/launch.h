#pragma once

#include <span>

#include "absl/time/time.h"
#include "lockstep/tools/cli/command.h"
#include "lockstep/tools/cli/process_tree.h"

namespace lockstep::internal::cli {

// Runs the command once per environment, as ranks 0, 1, ..., and relays their output. Explains a
// failure on the last line of standard error, and returns the job's exit code.
int launch(Arguments command, std::span<const EnvironmentChanges> environments,
           absl::Duration kill_after);

}  // namespace lockstep::internal::cli
