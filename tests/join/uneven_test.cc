// Ranks with different amounts of data.

#include <ATen/ops/full.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/stack.h>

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

TEST(Uneven, WithoutAJoinTheErrorNamesTheRanksAndTheCure) {
  const std::vector<std::string> message{
      "rank 0: all_reduce(Float[1], sum) at tests/join/uneven_test.cc:", "rank 1: zero_grad(",
      "inside a lockstep::Join"};
  expect_all_fail(2, message, [](const World& world) {
    const auto [plain, model, sharded] = make_twins(world, [] { return make_mlp(); });
    Optimizer optimizer = make_optimizer(OptimizerKind::kSgd, sharded);
    for (int batch = 0; batch < 4 + world.rank(); ++batch) {
      optimizer.zero_grad();
      model.loss({}).backward();
      optimizer.step();
    }
    model.loss({});
    world.all_reduce(at::ones({1}));
  });
}

TEST(Uneven, AJoinersUnsyncedGradientCountsOnce) {
  on_ranks(2, [](const World& world) {
    for (const OptimizerKind kind : {OptimizerKind::kSgd, OptimizerKind::kAdamW}) {
      const auto [plain, model, sharded] = make_twins(world, make_gpt);
      const std::vector<std::uint64_t> held{7, 4};
      const auto batch = [](std::uint64_t rank, std::uint64_t i) { return Batch{(10 * rank) + i}; };

      Optimizer optimizer = make_optimizer(kind, sharded);
      Join join(world);
      for (std::uint64_t i = 0; i < held[world.rank()]; ++i) {
        sharded.set_requires_gradient_sync(i % 3 == 2);
        sharded.backward(model.loss(batch(world.rank(), i)), 3);
        if (i % 3 == 2) optimizer.step();
      }
      join.finish();
      optimizer.step();  // Rank 0's seventh batch.

      const auto reference = make_reference_optimizer(kind, plain);
      for (std::uint64_t first = 0; first < 7; first += 3) {
        std::vector<at::Tensor> losses;
        for (const std::uint64_t rank : {0, 1}) {
          for (std::uint64_t i = first; i < std::min(first + 3, held[rank]); ++i) {
            losses.push_back(plain.loss(batch(rank, i)) / 3);
          }
        }
        reference->zero_grad();
        at::stack(losses).mean().backward();
        reference->step();
      }
      expect_same_weights(model, plain);
    }
  });
}

TEST(Uneven, AStatisticBetweenForwardAndBackwardCoversTheActiveRanks) {
  const auto share_statistic = [](const World& world, std::size_t /*epoch*/, std::size_t step) {
    const at::Tensor statistic = at::full({}, 10.0 * (world.rank() + 1));
    world.all_reduce(statistic, ReduceOp::kMean);
    EXPECT_EQ(statistic.item<double>(), step < 2 ? 15 : 20);
  };
  expect_parity_on_ranks(
      {.model = make_gpt, .epochs = {make_epoch({2, 4})}, .in_each_step = share_statistic});
}

TEST(Uneven, RanksMayHaveDifferentNumbersOfMicroBatches) {
  Epoch epoch = make_epoch({3, 3, 2}, 4);
  epoch[0][0].resize(1);
  epoch[1][1].clear();
  epoch[2][1].resize(2);
  for (const Divisor divisor : {Divisor::kWeight, Divisor::kContributors}) {
    expect_parity_on_ranks({.model = make_gpt, .epochs = {epoch}, .divisor = divisor});
  }
}

TEST(Uneven, SixteenRanks) {
  std::vector<int> steps;
  for (int rank = 0; rank < 16; ++rank) steps.push_back((rank * 7) % 5);
  expect_parity_on_ranks(
      {.model = [] { return make_mlp(); }, .epochs = {make_epoch(steps)}, .clip = 1});
}

}  // namespace
}  // namespace lockstep::testing
