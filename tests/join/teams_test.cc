// Ranks that share a batch, with one linear layer cut over them.

#include <torch/utils.h>
#include <chrono>
#include <numeric>

#include "lockstep/lockstep.h"
#include "lockstep/tests/support/ranks.h"
#include "lockstep/tests/support/scenario.h"
#include "lockstep/tests/support/scratch.h"

namespace lockstep::testing {
namespace {

Twins cut_twins(const World& world, int team_size, std::int64_t dimension = 0,
                const MixedPrecisionPolicy& policy = {}) {
  return make_twins(
      world, [dimension] { return make_cut({dimension}); },
      [&](ShardOptions& options) {
        options.mesh(Mesh(world, {{"shard"}, {"tensor", team_size}})).mixed_precision(policy);
      });
}

TEST(Teams, EachRankHasOnlyItsBoxAndTheNormCountsEachElementOnce) {
  on_ranks(6, [](const World& world) {
    for (const std::int64_t dimension : {0, 1}) {
      const auto [plain, model, sharded] = cut_twins(world, 3, dimension);
      EXPECT_EQ(model.parameter("second.weight").size(dimension), world.rank() % 3 == 0 ? 2 : 3);
      const auto team = static_cast<std::uint64_t>(world.rank() / 3);
      sharded.backward(model.loss({team, 3}), 3);
      ((plain.loss({0, 3}) + plain.loss({1, 3})) / 6).backward();

      EXPECT_TRUE(is_close(sharded.full_gradient(model.parameter("second.weight")),
                           plain.parameter("second.weight").grad(), 1e-12));
      double squares = 0;
      for (const at::Tensor& parameter : plain.parameters()) {
        if (parameter.grad().defined()) squares += parameter.grad().square().sum().item<double>();
      }
      EXPECT_NEAR(sharded.clip_grad_norm_(1e9).item<double>(), std::sqrt(squares), 1e-12);
    }
  });
}

TEST(Teams, WritesReachEveryBoxInMasterPrecision) {
  on_ranks(6, [](const World& world) {
    const auto [plain, model, sharded] =
        cut_twins(world, 3, 1, MixedPrecisionPolicy().param_dtype(at::kBFloat16));
    const torch::NoGradGuard no_grad;
    Join join(world);
    for (const TestModel* each : {&model, &plain}) {
      if (each == &model && world.rank() < 3) continue;
      const at::Tensor weight = each->parameter("second.weight");
      weight.add_(weight, 0.25);
      weight[5].fill_(7);
    }
    join.finish();
    expect_same_whole_weights(sharded, plain, 1e-15);
    EXPECT_TRUE(is_close(model.loss({1}), plain.loss({1}), 0.1));
  });
}

TEST(Teams, ARandomWriteLeavesTeammatesWithOneValueOfWhatIsNotCut) {
  on_ranks(4, [](const World& world) {
    const auto [plain, model, sharded] = cut_twins(world, 2);
    const torch::NoGradGuard no_grad;
    const at::Tensor gain = model.parameter("gain").normal_();
    const std::vector<at::Tensor> all = world.all_gather(gain);
    for (const at::Tensor& theirs : all) EXPECT_TRUE(is_close(theirs, all[0]));
  });
}

class TeamCheckpoints : public ScratchTest {};

TEST_F(TeamCheckpoints, ResumeUnderAnyOtherLayout) {
  on_ranks(6, [&](const World& world) {
    const Twins reference = cut_twins(world, 1);
    const auto reference_optimizer =
        make_reference_optimizer(OptimizerKind::kAdamW, reference.plain);
    std::uint64_t step = 0;
    for (const auto& [team_size, dimension] : {std::pair{3, 1}, {2, 0}, {1, 0}, {6, 1}}) {
      const auto [unused, model, sharded] = cut_twins(world, team_size, dimension);
      Optimizer optimizer = make_optimizer(OptimizerKind::kAdamW, sharded);
      Checkpointer checkpointer(world);
      checkpointer.add("model", sharded);
      checkpointer.add("optimizer", optimizer);
      if (step > 0) checkpointer.load(folder_ / std::to_string(step));

      if (world.rank() < team_size) sharded.backward(model.loss({step}), 1);
      optimizer.step();
      reference_optimizer->zero_grad();
      reference.plain.loss({step}).backward();
      reference_optimizer->step();
      expect_same_whole_weights(sharded, reference.plain);
      checkpointer.save(folder_ / std::to_string(++step));
    }
  });
}

TEST(Teams, TheSamplerDealsToTeams) {
  on_ranks(4, [](const World& world) {
    DistributedSampler sampler(5, world, Mesh(world, {{"tensor", 2}, {"shard", 2}}),
                               SamplerOptions().shuffle(false));
    using Samples = std::vector<std::size_t>;
    EXPECT_EQ(sampler.next(8), world.rank() % 2 == 0 ? (Samples{0, 2, 4}) : (Samples{1, 3}));
  });
}

// Rank 3 strays from rank 2, while the other team is in order.
void expect_divergence(const std::vector<std::string>& shown,
                       const std::function<void(const Twins&, bool strays)>& body) {
  std::vector<std::string> fragments{"the ranks of a team took different paths",
                                     "rank 2: ", "rank 3: "};
  fragments.insert(fragments.end(), shown.begin(), shown.end());
  expect_all_fail(4, fragments, [&](const World& world) {
    const Twins twins = cut_twins(world, 2);
    Optimizer optimizer = make_optimizer(OptimizerKind::kSgd, twins.sharded);
    Join join(world);
    body(twins, world.rank() == 3);
    optimizer.step();
    join.finish();
  });
}

TEST(Teams, AnotherShapeIsNamed) {
  expect_divergence(
      {"cut_linear on Double[3, 8]", "cut_linear on Double[4, 8]"},
      [](const Twins& twins, bool strays) { twins.model.loss({1, strays ? 4 : 3}).backward(); });
}

TEST(Teams, AnotherBranchIsNamed) {
  expect_divergence({"a gather of unit 'tower'"}, [](const Twins& twins, bool strays) {
    twins.model.loss({1, 3, strays ? path::kTower : 0}).backward();
  });
}

TEST(Teams, ARankThatSkipsTheirCollectiveIsNamed) {
  expect_divergence({"cut_linear on", "step("}, [](const Twins& twins, bool strays) {
    const UnshardScope gathered = twins.sharded.unshard();
    if (!strays) twins.model.loss({1});
  });
}

TEST(Teams, AnotherWeightIsNamed) {
  expect_divergence({"a backward of weight 2"}, [](const Twins& twins, bool strays) {
    twins.sharded.backward(twins.model.loss({1}), strays ? 2 : 1);
  });
}

TEST(Teams, JoiningAloneIsNamed) {
  expect_all_fail(2, {"the ranks of a team took different paths", "rank 1: Join::finish()"},
                  [](const World& world) {
                    const Twins twins = cut_twins(world, 2);
                    Join join(world);
                    if (world.rank() == 0) world.barrier();
                    join.finish();
                  });
}

}  // namespace
}  // namespace lockstep::testing
