// Ranks that run different parts of the model, or different models.

#include <ATen/ops/linear.h>
#include <ATen/ops/softplus.h>

#include "lockstep/join/join.h"
#include "lockstep/tests/support/ranks.h"
#include "lockstep/tests/support/scenario.h"

namespace lockstep::testing {
namespace {

// `paths[rank][step]`, with one batch in each step.
Scenario taking(const std::vector<std::vector<unsigned>>& paths, bool frozen_tower = false) {
  Epoch epoch;
  for (const std::vector<unsigned>& steps : paths) {
    RankEpoch& windows = epoch.emplace_back();
    for (const unsigned path : steps)
      windows.push_back({{(100 * epoch.size()) + windows.size(), 3, path}});
  }
  return {.model = [=] { return make_branching(frozen_tower); }, .epochs = {epoch}};
}

// An MLP of make_mlp's, called without its loss.
at::Tensor apply(const TestModel& mlp, at::Tensor x) {
  const std::vector<at::Tensor> parameters = mlp.parameters();
  x = x.to(parameters.front().device());
  for (std::size_t i = 0; i < parameters.size(); i += 2) {
    x = at::linear(x, parameters[i], parameters[i + 1]).tanh();
  }
  return x;
}

TEST(Paths, AHeadThatNoRankUsesStaysExactlyAsItIs) {
  using path::kHeadA, path::kHeadB, path::kHeadC;
  on_ranks(2, [](const World& world) {
    const auto head_c_after = [&](const std::vector<std::vector<unsigned>>& paths) {
      Scenario scenario = taking(paths);
      scenario.optimizer = OptimizerKind::kAdamW;
      const Trained trained = expect_parity(world, scenario);
      return trained.model.parameter("heads.c.weight").detach().clone();
    };
    const unsigned both = kHeadA | kHeadC;
    EXPECT_TRUE(is_close(head_c_after({{both, kHeadA, kHeadA}, {kHeadB, kHeadB, kHeadB}}),
                         head_c_after({{both}, {kHeadB}})));
  });
  // Had its moments or its step count moved meanwhile, its next update would differ.
  expect_parity_on_ranks(
      taking({{kHeadA | kHeadC, kHeadA, kHeadA, kHeadA}, {kHeadB, kHeadB, kHeadB, kHeadC}}));
}

TEST(Paths, RanksRouteToDifferentExpertsInEachStep) {
  const auto experts = [](unsigned set) { return set * path::kFirstExpert; };
  expect_parity_on_ranks(
      taking({{experts(0b0001), experts(0b0110), experts(0b1111), experts(0)},
              {experts(0b0010), experts(0b1001), experts(0b0100), experts(0b1000)},
              {experts(0b1100), experts(0b0110), experts(0), experts(0b0001)}}));
}

TEST(Paths, ATowerIsCalledNeverOnceAndTwice) {
  const unsigned twice = path::kTower | path::kTowerAgain;
  for (const bool frozen : {false, true}) {
    expect_parity_on_ranks(
        taking({{0, 0, twice}, {path::kTower, path::kTowerAgain, 0}, {twice, twice, 0}}, frozen));
  }
}

TEST(Paths, SomeRanksExitEarly) {
  expect_parity_on_ranks(taking({{path::kEarlyExit, path::kHeadA, path::kEarlyExit},
                                 {path::kHeadB, path::kEarlyExit, path::kEarlyExit}}));
}

TEST(Paths, GenerationStopsAtDifferentLengths) {
  on_ranks(2, [](const World& world) {
    const auto [plain, model, sharded] = make_twins(world, [] { return make_mlp(4); });
    const auto decode = [&](const TestModel& mlp) {
      const c10::InferenceMode inference;
      std::vector<std::int64_t> tokens{world.rank()};
      while (tokens.size() <= (world.rank() == 0 ? 2U : 9U)) {
        const at::Tensor state = random_values({8}, (tokens.size() * 8) + tokens.back()) * 9;
        tokens.push_back(apply(mlp, state).argmax().item<std::int64_t>());
      }
      return tokens;
    };
    EXPECT_EQ(decode(model), decode(plain));
  });
}

TEST(Paths, OneRankEvaluatesWhileTheOthersExit) {
  on_ranks(3, [](const World& world) {
    const auto [plain, model, sharded] = make_twins(world, make_gpt);
    if (world.rank() != 0) return;
    for (std::uint64_t batch = 0; batch < 5; ++batch) {
      EXPECT_TRUE(is_close(model.loss({batch}), plain.loss({batch}), 1e-12));
    }
  });
}

// One step of a GAN on these batches. The generator's backward leaves gradients in the critic,
// which only the module's zero_grad clears.
void gan_step(const TestModel& generator, const TestModel& critic,
              torch::optim::Optimizer& for_generator, torch::optim::Optimizer& for_critic,
              const std::vector<std::uint64_t>& seeds) {
  const auto share = static_cast<double>(seeds.size());
  const auto fake = [&](std::uint64_t seed) {
    return apply(generator, random_values({4, 8}, seed));
  };
  critic.zero_grad();
  for (const std::uint64_t seed : seeds) {
    (at::softplus(-apply(critic, random_values({4, 8}, ~seed))).mean() / share).backward();
    (at::softplus(apply(critic, fake(seed).detach())).mean() / share).backward();
  }
  for_critic.step();
  generator.zero_grad();
  for (const std::uint64_t seed : seeds) {
    (at::softplus(-apply(critic, fake(seed))).mean() / share).backward();
  }
  for_generator.step();
}

TEST(Paths, AGanWithUnevenData) {
  on_ranks(3, [](const World& world) {
    for (const OptimizerKind kind : {OptimizerKind::kSgd, OptimizerKind::kAdam}) {
      const Twins generator = make_twins(world, [] { return make_mlp(3); });
      const Twins critic = make_twins(world, [] { return make_mlp(2); });
      Optimizer for_generator = make_optimizer(kind, generator.sharded);
      Optimizer for_critic = make_optimizer(kind, critic.sharded);
      const std::vector<std::uint64_t> steps{2, 4, 0};
      Join join(world);
      for (std::uint64_t step = 0; step < steps[world.rank()]; ++step) {
        gan_step(generator.model, critic.model, for_generator, for_critic,
                 {(10 * step) + world.rank()});
      }
      join.finish();

      const auto plain_generator = make_reference_optimizer(kind, generator.plain);
      const auto plain_critic = make_reference_optimizer(kind, critic.plain);
      for (std::uint64_t step = 0; step < 4; ++step) {
        std::vector<std::uint64_t> seeds{(10 * step) + 1};
        if (step < 2) seeds.push_back(10 * step);
        gan_step(generator.plain, critic.plain, *plain_generator, *plain_critic, seeds);
      }
      expect_same_weights(generator.model, generator.plain);
      expect_same_weights(critic.model, critic.plain);
    }
  });
}

TEST(Paths, AWeightCountsForEveryModelThatTheLossReaches) {
  on_ranks(2, [](const World& world) {
    const Twins encoder = make_twins(world, [] { return make_mlp(2); });
    const Twins decoder = make_twins(world, [] { return make_mlp(3); });
    const auto loss = [](const TestModel& first, const TestModel& second, int rank) {
      return apply(second, apply(first, random_values({2 + (3 * rank), 8}, rank))).sum();
    };
    decoder.sharded.backward(loss(encoder.model, decoder.model, world.rank()),
                             2 + (3 * world.rank()));
    ((loss(encoder.plain, decoder.plain, 0) + loss(encoder.plain, decoder.plain, 1)) / 7)
        .backward();
    for (const Twins* twins : {&encoder, &decoder}) {
      make_optimizer(OptimizerKind::kSgd, twins->sharded).step();
      make_reference_optimizer(OptimizerKind::kSgd, twins->plain)->step();
      expect_same_weights(twins->model, twins->plain);
    }
  });
}

}  // namespace
}  // namespace lockstep::testing
