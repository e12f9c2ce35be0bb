// Training with spread experts, against the unsharded reference.

#include <torch/utils.h>
#include <csignal>

#include "lockstep/lockstep.h"
#include "lockstep/tests/support/mixture.h"
#include "lockstep/tests/support/ranks.h"
#include "lockstep/tests/support/scenario.h"
#include "lockstep/tests/support/scratch.h"

namespace lockstep::testing {
namespace {

ModelFactory mixture(MixtureModel kind = {}) {
  return [kind] { return make_mixture(kind); };
}

Twins spread_twins(const World& world, int ranks) {
  return make_twins(world, mixture(),
                    [ranks](ShardOptions& options) { options.expert_parallel(ranks); });
}

class ExpertRanks : public ::testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(OfFour, ExpertRanks, ::testing::Values(1, 2, 4));

TEST_P(ExpertRanks, ServeRanksThatHaveJoinedOrTakeOtherPaths) {
  Epoch epoch = make_epoch({7, 0, 2, 6}, 2);
  epoch[0][4][0].path = 0b0101;
  epoch[2][0][1].path = 0b1111;
  epoch[3][1].clear();
  expect_parity_on_ranks(
      {.model = mixture(), .epochs = {epoch}, .clip = 0.5, .expert_ranks = GetParam()});
}

TEST_P(ExpertRanks, MayHaveNoTokenOrAll) {
  expect_parity_on_ranks(
      {.model = mixture({.recomputes = true, .freezes_experts = true, .prefers_one = true}),
       .epochs = {make_epoch({2, 1, 2, 2})},
       .expert_ranks = GetParam()});
}

TEST_P(ExpertRanks, TakeTokensThatAreCut) {
  for (const bool sequence_parallel : {true, false}) {
    on_ranks(4, [&](const World& world) {
      expect_parity(world, {.model = mixture({.sequence_parallel = sequence_parallel}),
                            .epochs = {make_epoch({3}, 3)},
                            .clip = 0.5,
                            .tensor_size = 2,
                            .context_size = 2,
                            .token_dimension = 1,
                            .expert_ranks = GetParam()});
    });
  }
}

TEST(SpreadExperts, ServePipelinesOfOtherLengthsUnderEachSchedule) {
  on_ranks(6, [](const World& world) {
    Epoch epoch = make_epoch({4, 3, 1}, 3);
    epoch[1][0].resize(1);
    epoch[2][0].clear();
    for (const int schedule : {0, 1, 2, 3}) {
      expect_parity(world, {.model = mixture({.recomputes = schedule == 1}),
                            .epochs = {epoch},
                            .clip = 0.5,
                            .pipeline = static_cast<PipelineSchedule>(schedule),
                            .stages = 2,
                            .expert_ranks = 3});
    }
  });
}

TEST(SpreadExperts, ServeAPipelineThatEvaluatesWhileAnotherTrains) {
  on_ranks(4, [](const World& world) {
    torch::manual_seed(1);
    const TestModel plain = make_mixture();
    plain.move_to(world.device());
    torch::manual_seed(1);
    const TestModel model = make_mixture();
    const ShardedModel sharded = fully_shard(*model.module, world,
                                             ShardOptions(model.units)
                                                 .mesh(Mesh(world, {{"pipeline", 2}, {"shard"}}))
                                                 .pipeline(model.layers)
                                                 .expert_parallel(2));
    const Pipeline pipeline(sharded);
    if (world.rank() % 2 == 0) {
      pipeline.step({model.micro_batch({1})});
    } else {
      EXPECT_TRUE(is_close(pipeline.evaluate({model.micro_batch({2}), model.micro_batch({3})}),
                           plain.loss({2}) + plain.loss({3}), 1e-10));
    }
    (plain.loss({1}) / 3).backward();
    for (const char* name : {"0.experts.up", "3.experts.down"})
      EXPECT_TRUE(is_close(sharded.full_gradient(model.parameter(name)),
                           plain.parameter(name).grad(), 1e-10));
  });
}

TEST(SpreadExperts, NoGradientWaitsOnARankThatHasJoined) {
  on_ranks(4, [](const World& world) {
    const auto [plain, model, sharded] = spread_twins(world, 2);
    Join join(world);
    if (world.rank() == 0) model.loss({1}).backward();
    join.finish();
    EXPECT_EQ(sharded.stats().unreduced_bytes, 0);
    EXPECT_THAT(sharded.summary(), ::testing::HasSubstr("expert: 2"));
  });
}

TEST(SpreadExperts, ARankThatDiesWhileItServesIsNamed) {
  const std::vector<Outcome> outcomes = launch_world({.ranks = 3}, [](const World& world) {
    Experts layer(make_experts(3)->weights(),
                  [&](const at::Tensor& rows, const LocalExperts& /*own*/) {
                    if (world.rank() == 2) std::raise(SIGKILL);
                    return rows;
                  });
    const ShardedModel sharded = fully_shard(*layer, world, ShardOptions().expert_parallel(3));
    const at::Tensor ones = at::ones({4, 1}, world.device());
    if (world.rank() == 0) layer(ones, ones.to(at::kLong), ones).sum().item<float>();
    world.barrier();
  });
  for (const int rank : {0, 1}) expect_failure(outcomes[rank], {"rank 2", "is gone"});
}

class ExpertCheckpoints : public ScratchTest {};

TEST_F(ExpertCheckpoints, HoldEachExpertApartAndResumeOnAnyNumberOfRanks) {
  on_ranks(4, [&](const World& world) {
    const TestModel reference = spread_twins(world, 1).plain;
    const auto reference_optimizer = make_reference_optimizer(OptimizerKind::kAdamW, reference);
    std::uint64_t step = 0;
    for (const int ranks : {4, 1, 2, 4}) {
      const auto [unused, model, sharded] = spread_twins(world, ranks);
      Optimizer optimizer = make_optimizer(OptimizerKind::kAdamW, sharded);
      Checkpointer checkpointer(world);
      checkpointer.add("model", sharded);
      checkpointer.add("optimizer", optimizer);
      if (step > 0) checkpointer.load(folder_ / std::to_string(step));
      model.loss({step}).backward();
      optimizer.step();
      reference_optimizer->zero_grad();
      reference.loss({step}).backward();
      reference_optimizer->step();
      expect_same_weights(model, reference);
      checkpointer.save(folder_ / std::to_string(++step));
    }
    const auto stored = stored_dtypes(folder_ / "1");
    EXPECT_TRUE(stored.contains("2.experts.4.right.weight") && stored.contains("2.experts.bias"));
    EXPECT_FALSE(stored.contains("2.experts.up"));
    const auto without_one = WeightOptions().strict(false).rename([](const std::string& name) {
      return name == "1.experts.3.left.weight" ? std::nullopt : std::optional(name);
    });
    EXPECT_THAT([&] { load_weights(spread_twins(world, 2).sharded, folder_ / "1", without_one); },
                throws("only some experts of '1.experts.up'. Missing: 1.experts.3.left.weight"));
  });
}

}  // namespace
}  // namespace lockstep::testing
