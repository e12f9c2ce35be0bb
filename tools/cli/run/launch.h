#pragma once

#include <span>
#include <string>

#include "absl/time/time.h"
#include "lockstep/tools/cli/command.h"
#include "lockstep/tools/cli/run/process_tree.h"
#include "lockstep/tools/cli/run/supervisor.h"

namespace lockstep::internal::cli {

struct LaunchOptions {
  int first_rank = 0;
  absl::Duration kill_after;
  std::string log_dir{};  // With none, no logs are kept.
  int attempt = 0;
  int ranks = 0;  // On all hosts.
};

// Runs the command once per environment, as consecutive ranks, and relays their output. Explains a
// failure on the last line of standard error.
Outcome launch(Arguments command, std::span<const EnvironmentChanges> environments,
               const LaunchOptions& options);

}  // namespace lockstep::internal::cli
