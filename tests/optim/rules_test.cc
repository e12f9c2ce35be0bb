// Muon, 1-bit Adam, and an Optimizer with a rule for each group.

#include <torch/nn/modules/embedding.h>
#include <torch/optim/sgd.h>
#include <torch/utils.h>

#include "lockstep/lockstep.h"
#include "lockstep/tests/support/mixture.h"
#include "lockstep/tests/support/ranks.h"
#include "lockstep/tests/support/scenario.h"
#include "lockstep/tests/support/scratch.h"

namespace lockstep::testing {
namespace {

namespace optim = torch::optim;

class Rules : public ScratchTest {};

TEST_F(Rules, MuonEqualsAPlainOneUnderEveryLayout) {
  on_ranks(4, [&](const World& world) {
    const Scenario plain{.model = [] { return make_mixture(); },
                         .epochs = {make_epoch({3, 0, 2, 3})},
                         .optimizer = OptimizerKind::kMuon,
                         .clip = 0.5,
                         .schedule = warmup_schedule(2)};
    Scenario replicated = plain;
    replicated.replicas = replicated.expert_ranks = 2;
    replicated.configure = [&](ShardOptions& options) {
      options.offload(NVMeOffloadPolicy(folder_));
    };
    Scenario cut = plain;
    cut.stages = cut.tensor_size = 2;
    cut.pipeline = PipelineSchedule::k1F1B;
    cut.epochs = {make_epoch({2}, 2)};
    for (const Scenario& scenario : {plain, replicated, cut}) expect_parity(world, scenario);
  });
}

TEST_F(Rules, EachGroupHasItsOwnAndAJoinedRankAdoptsANewOne) {
  on_ranks(2, [](const World& world) {
    const auto [plain, model, sharded] = make_twins(world, [] { return make_mlp(2); });
    const auto sgd = optim::SGDOptions(0.1).momentum(0.5);
    Optimizer optimizer(sharded, {optim::OptimizerParamGroup({model.parameter("0.weight")})});
    optim::AdamW first(std::vector{plain.parameter("0.weight")});
    optim::SGD second(std::vector{plain.parameter("1.bias")}, sgd);
    Join join(world);
    if (world.rank() == 0) optimizer.add_param_group(group_of({model.parameter("1.bias")}, sgd));
    for (std::uint64_t step = 0; step < 2; ++step) {
      plain.zero_grad();
      plain.loss({step}).backward();
      first.step();
      second.step();
      if (world.rank() == 1) continue;
      model.loss({step}).backward();
      optimizer.step();
    }
    join.finish();
    expect_same_weights(model, plain);
    EXPECT_THAT(
        [&] { optimizer.add_param_group(group_of({model.parameter("0.bias")}, MuonOptions())); },
        throws("'0.bias' has the shape [8]"));
    EXPECT_THAT(
        [&] { Optimizer(sharded, {group_of(sharded.parameters(), OneBitAdamOptions(0.1, 0))}); },
        throws("compress_after of at least 1"));
  });
}

// A table whose rows are pulled towards zero, with noise.
struct Table {
  static constexpr std::int64_t kRows = 70;
  static constexpr std::int64_t kWarmUp = 3;

  Table(const World& world, int replicas, const OffloadPolicy& offload = {})
      : world(world),
        rows(torch::nn::Embedding::from_pretrained(
            random_values({kRows, 61}, 1),
            torch::nn::EmbeddingFromPretrainedOptions().freeze(false))),
        sharded(fully_shard(*rows, world,
                            ShardOptions()
                                .mesh(Mesh(world, {{"replicate", replicas}, {"shard"}}))
                                .offload(offload))),
        optimizer(sharded,
                  {group_of(sharded.parameters(),
                            OneBitAdamOptions(0.02, kWarmUp).betas({0.9, 0.99}).weight_decay(0))}) {
  }

  // Rank r has every (r + 1)th step. The last 10 rows come only after the warm-up, and the very
  // last never.
  at::Tensor loss(const at::Tensor& weight, std::int64_t step, int rank) const {
    const at::Tensor seen = weight.slice(0, 0, step < kWarmUp ? kRows - 10 : kRows - 1);
    return (seen - random_values(seen.sizes(), (step * 4) + rank).to(world.device()).div(4))
        .square()
        .sum();
  }
  void train_until(std::int64_t end) {
    while (optimizer.step_count() < end) {
      const std::int64_t step = optimizer.step_count();
      if (step % (world.rank() + 1) == 0)
        sharded.backward(loss(rows->weight, step, world.rank()), 1);
      sharded.clip_grad_norm_(1e4);
      optimizer.step();
    }
  }
  at::Tensor values() const { return sharded.full_parameter(rows->weight); }
  Checkpointer checkpointer() {
    Checkpointer made(world);
    made.add("model", sharded);
    made.add("optimizer", optimizer);
    return made;
  }

  World world;
  torch::nn::Embedding rows;
  ShardedModel sharded;
  Optimizer optimizer;
};

TEST_F(Rules, OneBitAdamFollowsAdamWithAFrozenVarianceInFewBytes) {
  on_ranks(4, [](const World& world) {
    constexpr std::int64_t kSteps = 40;
    Table table(world, 2);
    const at::Tensor start = table.values();
    // Without compression, by the documented formulas.
    at::Tensor weight = start.clone().requires_grad_();
    optim::AdamW adamw(std::vector{weight},
                       optim::AdamWOptions(0.02).betas({0.9, 0.99}).weight_decay(0));
    at::Tensor warm;
    for (std::int64_t step = 0; step < kSteps; ++step) {
      adamw.zero_grad();
      double ranks = 0;
      for (int rank = 0; rank < 4; ++rank) {
        if (step % (rank + 1) != 0) continue;
        table.loss(weight, step, rank).backward();
        ++ranks;
      }
      const torch::NoGradGuard no_grad;
      weight.grad().div_(ranks);
      if (step < Table::kWarmUp) {
        adamw.step();
        warm = weight.clone();
        continue;
      }
      const auto& state = static_cast<optim::AdamWParamState&>(*adamw.state().begin()->second);
      const at::Tensor root =
          (state.exp_avg_sq() / (1 - std::pow(0.99, Table::kWarmUp))).sqrt() + 1e-8;
      weight.sub_((state.exp_avg().lerp_(weight.grad().clamp(-10 * root, 10 * root), 0.1) / root)
                      .clamp(-1, 1),
                  0.02);
    }

    table.train_until(Table::kWarmUp);
    EXPECT_TRUE(is_close(table.values(), warm, 1e-9));
    const std::int64_t uncompressed = table.sharded.stats().replica_traffic_bytes;
    table.train_until(kSteps);
    const std::int64_t compressed = table.sharded.stats().replica_traffic_bytes - uncompressed;
    // These are doubles.
    EXPECT_GT(uncompressed / Table::kWarmUp, 50 * compressed / (kSteps - Table::kWarmUp));
    const at::Tensor actual = table.values();
    for (const at::Tensor& each : world.all_gather(actual)) EXPECT_TRUE(is_close(each, actual));
    const auto seen_early = [](const at::Tensor& all) {
      return all.slice(0, 0, Table::kRows - 11);
    };
    EXPECT_LT(
        seen_early(actual - weight).norm().div(seen_early(weight - warm).norm()).item<double>(),
        0.2);
    // Rows with no variance learn, and no faster than the learning rate.
    const auto seen_late = [](const at::Tensor& all) {
      return all.slice(0, Table::kRows - 10, Table::kRows - 1);
    };
    EXPECT_LT(seen_late(actual).norm().item<double>(),
              0.7 * seen_late(start).norm().item<double>());
    EXPECT_LE((actual - warm).abs().max().item<double>(),
              (0.02 * (kSteps - Table::kWarmUp)) + 1e-9);
  });
}

TEST_F(Rules, OneBitAdamResumesWithTheSameBitsAndOnOtherReplicas) {
  on_ranks(4, [&](const World& world) {
    Table first(world, 2, NVMeOffloadPolicy(folder_));
    first.train_until(6);
    first.checkpointer().save(folder_ / "saved");
    const at::Tensor saved = first.values();
    first.train_until(12);
    for (const int replicas : {2, 4, 1}) {
      Table second(world, replicas, NVMeOffloadPolicy(folder_));
      second.checkpointer().load(folder_ / "saved");
      second.train_until(12);
      const double error = (second.values() - first.values())
                               .norm()
                               .div((saved - first.values()).norm())
                               .item<double>();
      EXPECT_LE(error, replicas == 2 ? 0 : 0.5) << replicas;
    }
  });
}

TEST_F(Rules, OneBitAdamSharesAUnitWithAnotherRule) {
  on_ranks(2, [](const World& world) {
    const auto [plain, model, sharded] = make_twins(
        world, [] { return make_mlp(1, 128); },
        [](ShardOptions& options) { options.strategy(Strategy::kDdp); });
    Optimizer optimizer(sharded, {group_of({model.parameter("0.weight")}, OneBitAdamOptions(0, 1)),
                                  group_of({model.parameter("0.bias")}, optim::SGDOptions(0.1))});
    optim::SGD reference(std::vector{plain.parameter("0.bias")}, 0.1);
    std::vector<std::int64_t> traffic;
    for (std::uint64_t step = 0; step < 3; ++step) {
      reference.zero_grad();
      for (std::uint64_t half = 0; half < 4; half += 2) {
        ((plain.loss({step + half}) + plain.loss({step + half + 1})) / 2).backward();
        model.loss({step + half + world.rank()}).backward();
        sharded.sync_gradients();
      }
      reference.step();
      optimizer.step();
      traffic.push_back(sharded.stats().replica_traffic_bytes);
    }
    expect_same_weights(model, plain);
    EXPECT_LT(50 * (traffic[2] - traffic[1]), traffic[0]);
  });
}

TEST_F(Rules, AfterOneBitAdamOthersStillGetTheWholeGradient) {
  on_ranks(2, [](const World& world) {
    Table table(world, 2);
    table.train_until(5);
    const at::Tensor before = table.values().requires_grad_();
    ((table.loss(before, 0, 0) + table.loss(before, 0, 1)) / 2).backward();
    table.loss(table.rows->weight, 0, world.rank()).backward();
    EXPECT_GE(table.sharded.clip_grad_norm_(1e9).item<double>(),
              before.grad().norm().item<double>());
    EXPECT_TRUE(is_close(table.sharded.full_gradient(table.rows->weight), before.grad(), 1e-10));
    Optimizer sgd(table.sharded, {group_of(table.sharded.parameters(), optim::SGDOptions(1))});
    table.loss(table.rows->weight, 0, world.rank()).backward();
    sgd.step();
    EXPECT_TRUE(is_close(table.values(), before - (2 * before.grad()), 1e-10));
  });
}

}  // namespace
}  // namespace lockstep::testing
