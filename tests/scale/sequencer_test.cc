// The real sequencer, on more ranks than a test could start.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "lockstep/tests/scale/simulated_job.h"
#include "lockstep/tests/scale/simulated_world.h"

namespace lockstep::testing {
namespace {

TEST(SimulatedWorld, ARoundTakesAHopForEachLevelUpAndDown) {
  // With a fan-out of four, the last of 22 ranks is three levels down.
  std::vector<double> clocks(22);
  simulate_world(22, /*hop_seconds=*/1000, [&](const SimulatedRank& self) {
    EXPECT_EQ(self.channel.sum({1.0 * self.rank}, "a test").front(), 231);
    clocks[self.rank] = self.clock;
  });
  EXPECT_NEAR(clocks.front(), 3000, 100);
  EXPECT_NEAR(clocks.back(), 6000, 100);
}

TEST(Scale, ASteadyStepOf1024RanksTakesThreeRoundsWhoeverIsLate) {
  // The hops are long, so that the time of merging is lost in them.
  const std::vector<SimulatedStep> steps = run_simulated(
      {.ranks = 1024,
       .units = 4,
       .hop_seconds = 1000,
       .steps = [](int /*rank*/) { return 6; },
       .compute_seconds = [](int rank, int step) { return rank % 97 == step ? 9e5 : 1e5; }});
  EXPECT_EQ(steps.front().rounds, (3 * 4) + 2);
  EXPECT_EQ(steps.back().rounds, 3);
  EXPECT_LT(steps.back().agreement_seconds, (3 * 10 * 1000) + 100);
}

TEST(Scale, RanksThatJoinAtAnyStepServeTheRest) {
  const std::vector<SimulatedStep> steps =
      run_simulated({.ranks = 1024,
                     .units = 4,
                     .steps = [](int rank) { return rank == 1023 ? 24 : rank % 7; },
                     .compute_seconds = [](int /*rank*/, int /*step*/) { return 1; }});
  ASSERT_EQ(steps.size(), 24);
  // Each meeting takes a second round for its tally.
  EXPECT_EQ(steps.back().rounds, 5);
}

}  // namespace
}  // namespace lockstep::testing
