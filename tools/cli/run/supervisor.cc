#include "lockstep/tools/cli/run/supervisor.h"

#include <sys/wait.h>

#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace lockstep::internal::cli {
namespace {

constexpr absl::Duration kTimeToReport = absl::Seconds(2);
constexpr int kSignalExitBase = 128;

absl::Duration monotonic_time() {
  return absl::FromChrono(std::chrono::steady_clock::now().time_since_epoch());
}

std::string describe(int status) {
  if (WIFEXITED(status)) return absl::StrCat("exited with code ", WEXITSTATUS(status));
  return absl::StrCat("died of ", signal_name(WTERMSIG(status)));
}

std::string name_ranks(const std::set<int>& ranks) {
  return absl::StrCat(ranks.size() == 1 ? "rank " : "ranks ", absl::StrJoin(ranks, ", "));
}

class Supervisor {
 public:
  Supervisor(ProcessTree& tree, std::span<const pid_t> ranks, int first_rank,
             ProgressWatch& progress, absl::Duration kill_after)
      : tree_(tree), progress_(progress), kill_after_(kill_after) {
    for (int rank = 0; rank < std::ssize(ranks); ++rank) running_[ranks[rank]] = first_rank + rank;
  }

  Outcome run(const SignalQueue& signals) {
    while (!running_.empty()) {
      if (const auto signal = signals.wait(deadline_ - monotonic_time())) on_signal(*signal);
      if (!running_.empty() && monotonic_time() >= deadline_) on_deadline();
    }
    for (const auto& [fate, ranks] : later_fates_) {
      absl::StrAppend(&outcome_.explanation, "; ", name_ranks(ranks), " ", fate);
    }
    return outcome_;
  }

 private:
  // A job goes through these in order, and may skip some.
  enum class Phase : uint8_t { kRunning, kReporting, kAskedToStop, kKilled };

  void on_signal(SignalQueue::Signal signal) {
    if (signal.number == SIGCHLD) {
      while (const auto exit = tree_.collect(signal.sender)) on_exit(*exit);
    } else if (is_stop_request(signal.number)) {
      on_stop_request(signal.number);
    } else if (signal.number == SIGTSTP) {
      tree_.send(SIGTSTP);
      raise(SIGSTOP);
      tree_.send(SIGCONT);
    } else {
      tree_.send(signal.number);
    }
  }

  void on_exit(ProcessTree::Exit exit) {
    const int rank = running_.extract(exit.pid).mapped();
    if (exit.status == 0) return;
    // The job was asked to stop through one of its ranks, or on another host. That needs no
    // restart.
    if (phase_ == Phase::kRunning && WIFEXITED(exit.status) &&
        WEXITSTATUS(exit.status) == kSignalExitBase + SIGTERM)
      on_stop_request(SIGTERM);

    // An exception that nothing catches ends in SIGABRT, and may be no more than a peer's news.
    if (phase_ <= Phase::kReporting && WIFSIGNALED(exit.status) &&
        WTERMSIG(exit.status) != SIGABRT) {
      ++outcome_.ranks_killed;
    }
    switch (phase_) {
      case Phase::kRunning:
        outcome_.exit_code = WIFEXITED(exit.status) ? WEXITSTATUS(exit.status)
                                                    : kSignalExitBase + WTERMSIG(exit.status);
        outcome_.explanation =
            absl::StrCat("rank ", rank, " failed first: it ", describe(exit.status));
        enter(Phase::kReporting, kTimeToReport);
        break;
      case Phase::kReporting:
        later_fates_["then " + describe(exit.status)].insert(rank);
        break;
      case Phase::kAskedToStop:
        break;
      case Phase::kKilled:
        later_fates_["had to be killed"].insert(rank);
        break;
    }
  }

  void on_stop_request(int signal) {
    if (phase_ == Phase::kRunning) {
      outcome_.exit_code = kSignalExitBase + signal;
      outcome_.explanation = "stopped by " + signal_name(signal);
    }
    if (phase_ < Phase::kAskedToStop) {
      ask_to_stop(signal);
    } else if (signal == SIGINT) {
      kill_all();
    } else {
      tree_.send(signal);
    }
    outcome_.interrupted = true;
  }

  void on_deadline() {
    if (phase_ == Phase::kReporting) {
      ask_to_stop(SIGTERM);
    } else if (has_seen_progress()) {
      enter(Phase::kAskedToStop, kill_after_);
    } else {
      kill_all();
    }
  }

  bool has_seen_progress() {
    std::vector<pid_t> pids;
    for (const auto& [pid, rank] : running_) pids.push_back(pid);
    return progress_.has_seen_progress(pids);
  }

  void ask_to_stop(int signal) {
    has_seen_progress();  // What came before does not count.
    tree_.send(signal);
    tree_.send(SIGCONT);  // A suspended rank could not act on it.
    enter(Phase::kAskedToStop, kill_after_);
  }

  void kill_all() {
    tree_.send(SIGKILL);
    enter(Phase::kKilled, absl::InfiniteDuration());
  }

  void enter(Phase phase, absl::Duration limit) {
    phase_ = phase;
    deadline_ = monotonic_time() + limit;
  }

  ProcessTree& tree_;
  ProgressWatch& progress_;
  absl::Duration kill_after_;
  std::map<pid_t, int> running_;
  Phase phase_ = Phase::kRunning;
  absl::Duration deadline_ = absl::InfiniteDuration();
  Outcome outcome_;

  std::map<std::string, std::set<int>> later_fates_;
};

}  // namespace

Outcome supervise(ProcessTree& tree, std::span<const pid_t> ranks, int first_rank,
                  const SignalQueue& signals, ProgressWatch& progress, absl::Duration kill_after) {
  return Supervisor(tree, ranks, first_rank, progress, kill_after).run(signals);
}

}  // namespace lockstep::internal::cli
