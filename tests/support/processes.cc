#include "lockstep/tests/support/processes.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <iterator>
#include <thread>

#include "lockstep/collectives/network/socket.h"

namespace lockstep::testing {
namespace {

using internal::Clock;

[[noreturn]] void run_rank(int rank, int ranks, int port, int output,
                           const std::function<void(int)>& body) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  const rlimit no_core_dump{0, 0};
  setrlimit(RLIMIT_CORE, &no_core_dump);
  dup2(output, STDOUT_FILENO);
  dup2(output, STDERR_FILENO);
  setvbuf(stdout, nullptr, _IOLBF, 0);
  setenv("RANK", std::to_string(rank).c_str(), 1);
  setenv("WORLD_SIZE", std::to_string(ranks).c_str(), 1);
  setenv("MASTER_ADDR", "127.0.0.1", 1);
  setenv("MASTER_PORT", std::to_string(port).c_str(), 1);

  const bool passed = succeeds([&] { body(rank); });
  std::fflush(nullptr);
  _exit(passed ? 0 : 1);
}

std::string read_all(int fd) {
  std::string text(lseek(fd, 0, SEEK_END), '\0');
  text.resize(std::max<ssize_t>(0, pread(fd, text.data(), text.size(), 0)));
  return text;
}

bool reap(pid_t pid, int flags, Outcome& outcome) {
  int status = 0;
  if (waitpid(pid, &status, flags) != pid) return false;
  if (WIFEXITED(status)) outcome.exit_code = WEXITSTATUS(status);
  if (WIFSIGNALED(status)) outcome.signal = WTERMSIG(status);
  return true;
}

}  // namespace

bool succeeds(const std::function<void()>& body) {
  const auto* result = ::testing::UnitTest::GetInstance()->current_test_info()->result();
  const int inherited = result->total_part_count();
  try {
    body();
  } catch (const std::exception& error) {
    std::printf("rank %s threw: %s\n", std::getenv("RANK"), error.what());
    return false;
  }
  for (int i = inherited; i < result->total_part_count(); ++i) {
    if (result->GetTestPartResult(i).failed()) return false;
  }
  return true;
}

std::vector<Outcome> launch(const Launch& options, const std::function<void(int)>& body) {
  const std::filesystem::directory_iterator threads("/proc/self/task");
  EXPECT_TRUE(options.body_execs || std::distance(begin(threads), end(threads)) == 1)
      << "it is not safe to fork";
  const int port = internal::Listener("127.0.0.1", 0).port();
  std::vector<internal::FileDescriptor> outputs;
  std::vector<pid_t> running;
  std::fflush(nullptr);
  for (int rank = 0; rank < options.ranks; ++rank) {
    const int output = outputs.emplace_back(memfd_create("output", 0)).get();
    const pid_t pid = fork();
    if (pid == 0) run_rank(rank, options.ranks, port, output, body);
    if (pid < 0) std::abort();
    running.push_back(pid);
  }

  std::vector<Outcome> outcomes(options.ranks);
  const auto deadline = Clock::now() + options.deadline;
  for (int rank = 0; rank < options.ranks; ++rank) {
    while (rank != options.stuck_rank && running[rank] != 0 && Clock::now() < deadline) {
      if (reap(running[rank], WNOHANG, outcomes[rank])) running[rank] = 0;
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
    }
  }
  for (int rank = 0; rank < options.ranks; ++rank) {
    if (running[rank] != 0 && !reap(running[rank], WNOHANG, outcomes[rank])) {
      outcomes[rank].overran = true;
      kill(running[rank], SIGKILL);
      reap(running[rank], 0, outcomes[rank]);
    }
    outcomes[rank].output = read_all(outputs[rank].get());
  }
  return outcomes;
}

void expect_success(const std::vector<Outcome>& outcomes) {
  for (std::size_t rank = 0; rank < outcomes.size(); ++rank) {
    const Outcome& outcome = outcomes[rank];
    EXPECT_EQ(outcome.exit_code, 0)
        << "rank " << rank << " of " << outcomes.size()
        << (outcome.overran ? ", past the deadline" : "") << ", signal " << outcome.signal << ":\n"
        << outcome.output;
    // What goes wrong in a World's destructor is only printed.
    EXPECT_THAT(outcome.output, ::testing::Not(::testing::HasSubstr("lockstep: ")));
  }
}

void expect_failure(const Outcome& outcome, const std::vector<std::string>& fragments) {
  EXPECT_FALSE(outcome.overran) << outcome.output;
  EXPECT_EQ(outcome.exit_code, 1) << "signal " << outcome.signal << ":\n" << outcome.output;
  for (const std::string& fragment : fragments) {
    EXPECT_THAT(outcome.output, ::testing::HasSubstr(fragment));
  }
}

}  // namespace lockstep::testing
