#include "lockstep/testing.h"

#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <string>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "lockstep/tests/support/processes.h"

namespace lockstep::testing {
namespace {

// Tells a rank which of its test's calls it is there for.
constexpr const char* kCallVariable = "LOCKSTEP_TEST_CALL";
// Not 0, with which a rank that never reaches its call would end too.
constexpr int kPassed = 86;

std::optional<int> number_in(const char* variable) {
  const char* text = std::getenv(variable);
  int number = 0;
  if (text == nullptr || !absl::SimpleAtoi(text, &number)) return std::nullopt;
  return number;
}

struct CallCounter final : ::testing::EmptyTestEventListener {
  void OnTestStart(const ::testing::TestInfo& /*test*/) override { calls = 0; }
  int calls = 0;
};

int next_call() {
  static CallCounter* const counter = [] {
    auto* made = new CallCounter;
    ::testing::UnitTest::GetInstance()->listeners().Append(made);  // It takes ownership.
    return made;
  }();
  return counter->calls++;
}

std::vector<std::string> arguments_to_run(const ::testing::TestInfo& test) {
  std::vector<std::string> arguments;
  std::ifstream own("/proc/self/cmdline");
  for (std::string word; std::getline(own, word, '\0');) arguments.push_back(word);
  arguments.insert(arguments.end(),
                   {absl::StrCat("--gtest_filter=", test.test_suite_name(), ".", test.name()),
                    "--gtest_output=", "--gtest_repeat=1", "--gtest_brief=1"});
  return arguments;
}

void become_rank(std::vector<std::string> arguments, int call) {
  // These would make the rank skip the test, or write the reports of the process that started it.
  for (const char* variable : {"GTEST_SHARD_INDEX", "GTEST_SHARD_STATUS_FILE", "GTEST_TOTAL_SHARDS",
                               "TEST_PREMATURE_EXIT_FILE", "XML_OUTPUT_FILE"}) {
    unsetenv(variable);
  }
  setenv(kCallVariable, std::to_string(call).c_str(), 1);
  setenv("OMP_NUM_THREADS", "1", /*replace=*/0);
  std::vector<char*> words;
  words.reserve(arguments.size() + 1);
  for (std::string& argument : arguments) words.push_back(argument.data());
  words.push_back(nullptr);
  execv("/proc/self/exe", words.data());
  std::perror("cannot start the test program again");
}

[[noreturn]] void run_rank(const std::function<void(const World&)>& body,
                           const InitOptions& options) {
  setvbuf(stdout, nullptr, _IONBF, 0);  // So that a crash loses nothing.
  const bool passed = succeeds([&] { body(init(options)); });
  std::fflush(nullptr);
  _exit(passed ? kPassed : 1);
}

std::string how_it_failed(const Outcome& outcome) {
  if (outcome.overran) return "was still running at the deadline";
  if (outcome.signal != 0) return absl::StrCat("was ended by signal ", outcome.signal);
  return outcome.exit_code == 0 ? "ended without finishing its body" : "failed";
}

}  // namespace

void run_on_ranks(const std::function<void(const World&)>& body, const RankOptions& options,
                  CallSite site) {
  const ::testing::TestInfo* test = ::testing::UnitTest::GetInstance()->current_test_info();
  if (test == nullptr) throw Error("run_on_ranks must be called inside a test");
  const int call = next_call();
  if (const std::optional<int> wanted = number_in(kCallVariable)) {
    if (call == *wanted) run_rank(body, options.init());
    return;
  }

  const int ranks = options.ranks().value_or(number_in("LOCKSTEP_TEST_RANKS").value_or(0));
  if (ranks < 1) {
    throw Error(
        "run_on_ranks needs a positive number of ranks: from lockstep_test(ranks = N), from "
        "RankOptions::ranks, or outside Bazel from LOCKSTEP_TEST_RANKS");
  }
  const std::vector<std::string> arguments = arguments_to_run(*test);
  const std::vector<Outcome> outcomes =
      launch({.ranks = ranks, .deadline = options.deadline(), .body_execs = true},
             [&](int /*rank*/) { become_rank(arguments, call); });
  for (int rank = 0; rank < ranks; ++rank) {
    if (outcomes[rank].exit_code == kPassed) continue;
    ADD_FAILURE_AT(site.file(), site.line())
        << "rank " << rank << " of " << ranks << " " << how_it_failed(outcomes[rank]) << ":\n"
        << outcomes[rank].output;
  }
}

}  // namespace lockstep::testing
