#include "lockstep/testing.h"

#include <ATen/ops/full.h>
#include <ATen/ops/rand.h>
#include <gtest/gtest-spi.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <stdexcept>

namespace lockstep::testing {
namespace {

const auto kOneRank = [] { return RankOptions().ranks(1); };

void expect_size(int size, const World& world) {
  const at::Tensor ones = at::full({}, 1, world.device());
  world.all_reduce(ones);
  EXPECT_EQ(ones.item<int>(), size);
}

// Fails as run_on_ranks does, but a rank's own expectations are not intercepted.
std::vector<std::string> failures_of(const std::function<void(const World&)>& body,
                                     const RankOptions& options) {
  ::testing::TestPartResultArray results;
  std::optional<::testing::ScopedFakeTestPartResultReporter> reporter(std::in_place, &results);
  run_on_ranks(
      [&](const World& world) {
        reporter.reset();
        body(world);
      },
      options);
  reporter.reset();
  std::vector<std::string> messages;
  messages.reserve(results.size());
  for (int i = 0; i < results.size(); ++i) {
    messages.emplace_back(results.GetTestPartResult(i).message());
  }
  return messages;
}

void expect_one_failure(const std::string& fragment, const std::function<void(const World&)>& body,
                        const RankOptions& options = kOneRank()) {
  const std::vector<std::string> failures = failures_of(body, options);
  ASSERT_EQ(failures.size(), 1);
  EXPECT_NE(failures[0].find(fragment), std::string::npos) << failures[0];
}

TEST(RunOnRanks, EachCallHasItsOwnWorldEvenAfterTensorWork) {
  const at::Tensor square = at::rand({512, 512});
  EXPECT_GT(square.mm(square).sum().item<float>(), 0);
  run_on_ranks([](const World& world) { expect_size(3, world); });
  run_on_ranks([](const World& world) { expect_size(2, world); }, RankOptions().ranks(2));
}

TEST(RunOnRanks, AFailedExpectationNamesItsRank) {
  expect_one_failure(
      "rank 1 of 2 failed", [](const World& world) { EXPECT_EQ(world.rank(), 0); },
      RankOptions().ranks(2));
}

TEST(RunOnRanks, AnExceptionIsShown) {
  expect_one_failure("out of cheese",
                     [](const World&) { throw std::runtime_error("out of cheese"); });
}

TEST(RunOnRanks, ACrashFails) {
  const auto crash = [](const World&) {
    std::puts("last words");
    std::raise(SIGKILL);
  };
  expect_one_failure("was ended by signal 9", crash);
  expect_one_failure("last words", crash);
}

TEST(RunOnRanks, AnEarlyExitFails) {
  expect_one_failure("without finishing", [](const World&) { _exit(0); });
}

TEST(RunOnRanks, AHangEndsAtTheDeadline) {
  expect_one_failure(
      "deadline", [](const World&) { pause(); }, kOneRank().deadline(std::chrono::seconds(1)));
}

TEST(RunOnRanks, TheOptionsReachInit) {
  expect_one_failure(
      "not on META", [](const World&) {}, kOneRank().init(InitOptions().device_type(c10::kMeta)));
}

TEST(RunOnRanks, TheNumberOfRanksIsChecked) {
  EXPECT_THROW(run_on_ranks([](const World&) {}, RankOptions().ranks(0)), Error);
}

}  // namespace
}  // namespace lockstep::testing
