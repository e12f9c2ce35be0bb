#include "lockstep/tools/cli/run/launch.h"

#include <fcntl.h>
#include <unistd.h>

#include <chrono>
#include <cstdlib>
#include <future>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "lockstep/collectives/control/progress.h"
#include "lockstep/tools/cli/posix.h"
#include "lockstep/tools/cli/run/output_relay.h"
#include "lockstep/tools/cli/run/progress_watch.h"
#include "lockstep/tools/cli/run/signals.h"

namespace lockstep::internal::cli {
namespace {

struct Ranks {
  std::vector<pid_t> pids;
  std::vector<ProcessOutput> outputs;
};

std::shared_ptr<LogFile> open_log(const LaunchOptions& options, const std::string& name) {
  if (options.log_dir.empty()) return nullptr;
  return std::make_shared<LogFile>(options.log_dir, name, options.attempt, options.ranks);
}

Ranks start_ranks(ProcessTree& tree, Arguments command,
                  std::span<const EnvironmentChanges> environments, const ProgressWatch& progress,
                  const LaunchOptions& options) {
  const FileDescriptor nothing(checked(open("/dev/null", O_RDONLY | O_CLOEXEC), "open /dev/null"));
  Ranks ranks;
  for (int i = 0; i < std::ssize(environments); ++i) {
    const int rank = options.first_rank + i;
    const auto log = open_log(options, absl::StrCat("rank-", rank));
    // Ranks are not the terminal's foreground group, so reading it would suspend them.
    const int in = rank == 0 && isatty(STDIN_FILENO) == 0 ? STDIN_FILENO : nothing.get();
    EnvironmentChanges environment = environments[i];
    environment[kProgressVariable] = progress.path();
    Pipe out;
    Pipe err;
    ranks.pids.push_back(
        tree.start(command, environment, {in, out.writer.get(), err.writer.get()}));
    ranks.outputs.push_back(
        {absl::StrCat("[rank ", rank, "] "), std::move(out.reader), std::move(err.reader), log});
  }
  return ranks;
}

// Waits for as long as the reader of our output takes, unless we have been asked to stop.
void finish_writing(const std::future<void>& writing, const SignalQueue& signals, Outcome outcome) {
  constexpr std::chrono::seconds kPatience(2);
  while (writing.wait_for(kPatience) == std::future_status::timeout) {
    while (const auto signal = signals.wait(absl::ZeroDuration())) {
      outcome.interrupted |= is_stop_request(signal->number);
    }
    if (outcome.interrupted) std::_Exit(outcome.exit_code != 0 ? outcome.exit_code : 1);
  }
}

}  // namespace

Outcome launch(Arguments command, std::span<const EnvironmentChanges> environments,
               const LaunchOptions& options) {
  open_standard_streams();
  const auto own_log = open_log(options, absl::StrCat("launcher-", options.first_rank));
  const SignalQueue signals;
  // Writing has a thread of its own, so that a stalled reader cannot hold up a signal.
  std::future<void> relaying;
  Outcome outcome;
  {
    FileDescriptor relay_lifeline;  // Closes after the tree has gone.
    ProcessTree tree;
    ProgressWatch progress;
    Ranks ranks = start_ranks(tree, command, environments, progress, options);
    Pipe done;
    relay_lifeline = std::move(done.writer);
    relaying = std::async(std::launch::async, relay_output, std::move(ranks.outputs),
                          std::move(done.reader));
    outcome =
        supervise(tree, ranks.pids, options.first_rank, signals, progress, options.kill_after);
  }
  const auto last_words = [&] {
    relaying.wait();
    if (outcome.explanation.empty()) return;
    const std::string line = absl::StrCat("lockstep: ", outcome.explanation, "\n");
    if (own_log) own_log->write(line);
    write_all(STDERR_FILENO, line);
  };
  finish_writing(std::async(std::launch::async, last_words), signals, outcome);
  return outcome;
}

}  // namespace lockstep::internal::cli
