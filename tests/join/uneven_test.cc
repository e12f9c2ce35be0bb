// Ranks with different amounts of data.

#include <ATen/ops/full.h>
#include <ATen/ops/ones.h>

#include "lockstep/join/join.h"
#include "lockstep/tests/support/ranks.h"
#include "lockstep/tests/support/scenario.h"

namespace lockstep::testing {
namespace {

TEST(Uneven, FiveThreeOneAndNoBatchesWithEachDivisor) {
  for (const Divisor divisor : {Divisor::kWeight, Divisor::kContributors, Divisor::kWorldSize}) {
    SCOPED_TRACE(static_cast<int>(divisor));
    // Rank 3 sits out the first epoch, so its schedule must have kept up by itself.
    expect_parity_on_ranks({.model = make_gpt,
                            .epochs = {make_epoch({5, 3, 1, 0}), make_epoch({0, 1, 3, 5}, 1, 2)},
                            .divisor = divisor,
                            .clip = 0.3,
                            .schedule = cosine_schedule(3, 10, 0.1)});
  }
}

TEST(Uneven, MicroBatchesCountByTheirItemsAndAStepWithNoneIsSkipped) {
  const RankEpoch first{{{1, 1}, {2, 7}}, {{3, 0}}, {{4, 2}}, {{5, 5}}};
  const RankEpoch second{{{6, 0}, {7, 24}}, {{8, 0}, {9, 0}}, {{10, 3}}};
  expect_parity_on_ranks({.model = [] { return make_mlp(); },
                          .epochs = {{first, second}},
                          .clip = 10,
                          .schedule = warmup_schedule(3)});
}

}  // namespace
}  // namespace lockstep::testing
