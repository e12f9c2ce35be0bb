// Ranks that share a batch, with two linear layers cut over them.

#include <torch/utils.h>
#include <chrono>
#include <numeric>

#include <csignal>
#include "lockstep/lockstep.h"
#include "lockstep/tests/support/ranks.h"
#include "lockstep/tests/support/scenario.h"
#include "lockstep/tests/support/scratch.h"

namespace lockstep::testing {
namespace {

Twins cut_twins(const World& world, int team_size, std::int64_t groups = 1,
                const MixedPrecisionPolicy& policy = {}) {
  return make_twins(
      world, [groups] { return make_cut({groups}); },
      [&](ShardOptions& options) {
        options.mesh(Mesh(world, {{"shard"}, {"tensor", team_size}})).mixed_precision(policy);
      });
}

TEST(Teams, ParametersKeepTheirShapesAndTheNormCountsEachElementOnce) {
  on_ranks(6, [](const World& world) {
    for (const std::int64_t groups : {1, 2}) {
      const auto [plain, model, sharded] = cut_twins(world, 3, groups);
      EXPECT_EQ(model.parameter("wide.weight").sizes(), plain.parameter("wide.weight").sizes());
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
    expect_same_weights(model, plain, 1e-15);
    EXPECT_TRUE(is_close(model.loss({1}), plain.loss({1}), 0.1));
  });
}

TEST(Teams, ARandomWriteLeavesTeammatesWithOneValueOfWhatIsNotCut) {
  on_ranks(4, [](const World& world) {
    const auto [plain, model, sharded] = cut_twins(world, 2);
    const torch::NoGradGuard no_grad;
    torch::manual_seed(world.rank());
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
    for (const auto& [team_size, groups] : {std::pair{3, 2}, {2, 3}, {1, 1}, {6, 1}}) {
      const auto [unused, model, sharded] = cut_twins(world, team_size, groups);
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
      expect_same_weights(model, reference.plain);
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
      {"of Double[3, 8] for aten::", "of Double[4, 8] for aten::"},
      [](const Twins& twins, bool strays) { twins.model.loss({1, strays ? 4 : 3}).backward(); });
}

TEST(Teams, AnotherBranchIsNamed) {
  expect_divergence({"a gather of unit 'tower'"}, [](const Twins& twins, bool strays) {
    twins.model.loss({1, 3, strays ? path::kTower : 0}).backward();
  });
}

TEST(Teams, ARankThatSkipsTheirCollectiveIsNamed) {
  expect_divergence({"a reduce-scatter of Double[3, 8]", "step("},
                    [](const Twins& twins, bool strays) {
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

TEST(Teams, AnotherSeedIsNamed) {
  expect_divergence({"with random seed 41", "with random seed 42"},
                    [](const Twins& twins, bool strays) {
                      torch::manual_seed(strays ? 42 : 41);
                      twins.model.loss({1}).backward();
                    });
}

TEST(Teams, ATeammateThatDiesIsNamedOnEverySurvivor) {
  const std::vector<Outcome> outcomes = launch_world({4}, [](const World& world) {
    const Twins twins = cut_twins(world, 2);
    {
      const UnshardScope gathered = twins.sharded.unshard();
      twins.model.loss({1});
      if (world.rank() == 3) std::raise(SIGKILL);
      twins.model.loss({1});
    }
    world.barrier();
  });
  for (const int rank : {0, 1, 2}) expect_failure(outcomes[rank], {"rank 3"});
}

TEST(Teams, APlanThatCannotBeIsRefusedByName) {
  on_ranks(4, [](const World& world) {
    const auto expect_refused = [&](const std::optional<TensorParallelPlan>& plan,
                                    const std::string& message,
                                    const std::vector<Mesh::Dimension>& mesh = {{"tensor"}}) {
      const TestModel model = make_cut();
      const auto options = ShardOptions().mesh(Mesh(world, mesh)).tensor_parallel(plan);
      EXPECT_THAT([&] { (void)fully_shard(*model.module, world, options); }, throws(message));
    };
    using Plan = TensorParallelPlan;
    expect_refused(std::nullopt, "needs ShardOptions::tensor_parallel");
    expect_refused(Plan().columns("wider"),
                   "the pattern 'wider' of the TensorParallelPlan matches no");
    expect_refused(Plan().columns("wider"), "the pattern 'wider'", {{"shard"}});
    expect_refused(
        Plan().columns("wide", 2),
        "cannot cut 'wide.weight': its 12 outputs do not divide among 4 ranks in each of 2 groups");
    expect_refused(Plan().columns("wide", 0), "cannot cut 'wide.weight'");
    expect_refused(Plan().columns("first").rows("fir*"), "cuts 'first.weight' in two ways");
    expect_refused(Plan().rows("first"), "'context' must come straight after 'shard'",
                   {{"context", 2}, {"shard"}});
  });
}

}  // namespace
}  // namespace lockstep::testing
