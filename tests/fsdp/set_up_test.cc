// How units are chosen, and what fully_shard and the optimizers refuse.

#include <torch/nn.h>
#include <torch/optim.h>

#include "lockstep/lockstep.h"
#include "lockstep/tests/support/ranks.h"
#include "lockstep/tests/support/scenario.h"

namespace lockstep::testing {
namespace {

namespace nn = torch::nn;

// The units that hold each parameter, numbered in order of appearance.
std::vector<int> units_of(const World& world, const TestModel& model, const ShardOptions& options) {
  const ShardedModel sharded = fully_shard(*model.module, world, options);
  std::vector<int> units;
  const std::vector<at::Tensor> parameters = sharded.parameters();
  int count = 0;
  for (const at::Tensor& parameter : parameters) {
    const auto first = std::ranges::find_if(parameters, [&](const at::Tensor& other) {
      return other.storage().unsafeGetStorageImpl() == parameter.storage().unsafeGetStorageImpl();
    });
    units.push_back(first->is_same(parameter) ? count++ : units[first - parameters.begin()]);
  }
  return units;
}

TEST(Units, AreChosenByTypeSizePredicateOrList) {
  on_ranks(1, [](const World& world) {
    using ::testing::ElementsAre;
    EXPECT_THAT(units_of(world, make_mlp(), {}), ElementsAre(0, 0, 0, 0, 0, 0));
    EXPECT_THAT(units_of(world, make_mlp(), ShardOptions().units<nn::GRUImpl, nn::LinearImpl>()),
                ElementsAre(0, 0, 1, 1, 2, 2));
    EXPECT_THAT(units_of(world, make_mlp(), ShardOptions().units([](const auto& path, const auto&) {
                  return path == "1";
                })),
                ElementsAre(0, 0, 1, 1, 0, 0));
    const TestModel listed = make_mlp();
    EXPECT_THAT(units_of(world, listed, ShardOptions().units({listed.module->children()[2]})),
                ElementsAre(0, 0, 0, 0, 1, 1));
    // 108, 8, 148 and 34 elements.
    EXPECT_THAT(units_of(world, make_convolutional(), ShardOptions().min_unit_elements(100)),
                ElementsAre(0, 1, 1, 2, 2, 1, 1));
  });
}

TEST(Units, ATiedWeightIsOneParameterInTheUnitThatHoldsAllItsUses) {
  on_ranks(1, [](const World& world) {
    const TestModel model = make_tied();
    EXPECT_THAT(units_of(world, model, model.units), ::testing::ElementsAre(0, 1, 1, 2));
  });
}

TEST(FullyShard, RefusesWhatCannotWorkAndChangesNothing) {
  on_ranks(2, [](const World& world) {
    const TestModel model = make_mlp();
    const auto shard = [&](nn::Module& module, const ShardOptions& options = {}) {
      return [&module, &world, options] { (void)fully_shard(module, world, options); };
    };
    EXPECT_THAT(shard(*model.module, ShardOptions().units<nn::GRUImpl>()), throws("matches no"));
    EXPECT_THAT(shard(*model.module, ShardOptions().units({nn::Linear(1, 1).ptr()})),
                throws("no part of the model"));
    EXPECT_THAT(shard(*model.module, ShardOptions().gather_budget_bytes(-1)),
                throws("gather_budget_bytes"));
    EXPECT_THAT(shard(*model.module, ShardOptions().min_unit_elements(0)),
                throws("min_unit_elements"));
    nn::ReLU relu;
    EXPECT_THAT(shard(*relu), throws("no parameters"));
    nn::Sequential renormalising(nn::Embedding(nn::EmbeddingOptions(3, 3).max_norm(1)));
    EXPECT_THAT(shard(*renormalising), throws("'0': with max_norm"));
    const TestModel aliased = make_mlp();
    aliased.parameter("2.bias").set_data(aliased.parameter("0.weight")[1]);
    EXPECT_THAT(shard(*aliased.module), throws("'0.weight' and '2.bias'"));

    const ShardedModel sharded = fully_shard(*model.module, world);
    EXPECT_THAT(shard(*model.module), throws("'0.weight': it is sharded already"));
    EXPECT_THAT(shard(*model.module->children()[1]), throws("sharded already"));
    model.loss({}).backward();
  });
}

TEST(FullyShard, RefusesContradictoryOptionsByName) {
  on_ranks(4, [](const World& world) {
    const TestModel model = make_mlp();
    const auto expect_refused = [&](const ShardOptions& options, const std::string& message) {
      EXPECT_THAT([&] { (void)fully_shard(*model.module, world, options); }, throws(message));
    };
    EXPECT_THAT([&] { Mesh(world, {{"replicate", 3}, {"shard"}}); },
                throws("(replicate=3, shard=-1) does not divide a world of size 4"));
    EXPECT_THAT([&] { Mesh(world, {{"shard", 2}}); }, throws("does not divide"));
    EXPECT_THAT([&] { Mesh(world, {{"a", 2}, {"a", 2}}); }, throws("different name"));
    EXPECT_THAT([&] { Mesh(world, {{"a"}, {"b"}}); }, throws("only one may be -1"));
    const auto with = [](Strategy strategy) { return ShardOptions().strategy(strategy); };
    expect_refused(ShardOptions().mesh(Mesh(world, {{"rows", 2}, {"shard", 2}})), "not 'rows'");
    expect_refused(with(Strategy::kDdp).mesh(Mesh(world, {{"shard"}})), "DDP shards nothing");
    expect_refused(with(Strategy::kZero2).reshard_after_forward(true),
                   "reshard_after_forward(true) contradicts the strategy ZeRO-2");
    expect_refused(with(Strategy::kZero1).gather_budget_bytes(1),
                   "gather_budget_bytes contradicts");
    expect_refused(with(Strategy::kDdp).custom_all_gather([](const auto&, const auto&) {}),
                   "custom_all_gather");
    expect_refused(ShardOptions().reshard_group_size(3), "does not divide the 4 ranks");
    expect_refused(ShardOptions().reshard_group_size(2).reshard_after_forward(false),
                   "contradicts");
    expect_refused(ShardOptions().mixed_precision(MixedPrecisionPolicy().param_dtype(at::kInt)),
                   "param_dtype must be");
    expect_refused(ShardOptions().units_named("h.*"), "'h.*' of units_named matches no");
    expect_refused(ShardOptions().unit_options("1", {}), "'1' of unit_options matches no unit");
    expect_refused(ShardOptions().ignored_parameters({at::ones({1})}), "no parameter of the model");
    EXPECT_THAT([&] { GradScaler(world, GradScalerOptions().backoff_factor(2)); },
                throws("backoff_factor"));
  });
}

TEST(FullyShard, RanksMustChooseTheSameStrategy) {
  expect_all_fail(2, {"rank 0 has ZeRO-3 (shards: 2, replicas: 1) where rank 1 has DDP"},
                  [](const World& world) {
                    const auto strategy = world.rank() == 0 ? Strategy::kZero3 : Strategy::kDdp;
                    (void)fully_shard(*make_mlp().module, world, ShardOptions().strategy(strategy));
                  });
}

TEST(FullyShard, NamesTheFirstDifferenceBetweenRanksModels) {
  const auto check = [](const ModelFactory& odd_one, const std::string& difference) {
    expect_all_fail(3, {"ranks built different models", difference}, [&](const World& world) {
      const TestModel model = world.rank() == 2 ? odd_one() : make_mlp();
      (void)fully_shard(*model.module, world, model.units);
    });
  };
  check([] { return make_mlp(3, 9); },
        "'0.weight' Double[8, 8] in unit '0' where rank 2 has parameter '0.weight' Double[9, 9]");
  check([] { return make_mlp(4); },
        "rank 0 has nothing more where rank 2 has parameter '3.weight'");
  check(
      [] {
        TestModel model = make_mlp();
        model.parameter("1.bias").set_requires_grad(false);
        return model;
      },
      "frozen parameter '1.bias'");
}

TEST(FullyShard, GivesEveryRankTheBuffersOfRankZero) {
  on_ranks(2, [](const World& world) {
    const TestModel model = make_convolutional();
    for (const at::Tensor& buffer : model.buffers()) buffer.fill_(5 + world.rank());
    const ShardedModel sharded = fully_shard(*model.module, world);
    for (const at::Tensor& buffer : model.buffers()) EXPECT_TRUE(buffer.eq(5).all().item<bool>());
  });
}

TEST(FullyShard, AModuleWithoutItsHandleSaysSo) {
  on_ranks(2, [](const World& world) {
    const TestModel model = make_mlp();
    at::Tensor loss;
    {
      const ShardedModel sharded = fully_shard(*model.module, world);
      loss = model.loss({});
    }
    EXPECT_THAT([&] { model.loss({}); }, throws("ShardedModel has been destroyed"));
    EXPECT_THAT([&] { loss.backward(); }, throws("ShardedModel has been destroyed"));
  });
}

TEST(Optimizers, RefuseWhatCannotWork) {
  on_ranks(2, [](const World& world) {
    const auto [plain, model, sharded] = make_twins(world, [] { return make_mlp(); });
    using Groups = Optimizer::ParamGroups;
    EXPECT_THAT(
        [&] { Optimizer::wrap<torch::optim::LBFGS>(sharded, torch::optim::LBFGSOptions()); },
        throws("LBFGS cannot be sharded"));
    EXPECT_THAT([&] { AdamW(sharded, Groups{plain.parameters()}); },
                throws("no parameter of this"));
    EXPECT_THAT([&] { AdamW(sharded, Groups{model.parameters(), model.parameters()}); },
                throws("'0.weight' twice"));
    EXPECT_THAT([&] { AdamW(sharded, torch::optim::AdamWOptions(-1)); }, throws("learning rate"));
    EXPECT_THAT([&] { sharded.clip_grad_norm_(-1); }, throws("limit"));
    EXPECT_THAT([&] { sharded.backward(model.loss({}), NAN); }, throws("weight"));
    AdamW optimizer(sharded, Groups{std::vector{model.parameter("0.bias")}});
    EXPECT_THAT([&] { optimizer.add_param_group(std::vector{model.parameter("0.bias")}); },
                throws("twice"));
    optimizer.param_groups()[0].params()[0] = model.parameter("1.bias");
    EXPECT_THAT([&] { optimizer.step(); }, throws("lockstep::Optimizer::add_param_group"));
  });
}

TEST(Optimizers, AdamWSupportsAmsgradAndAClosure) {
  on_ranks(2, [](const World& world) {
    const auto [plain, model, sharded] = make_twins(world, [] { return make_mlp(); });
    const auto options = torch::optim::AdamWOptions(0.01).betas({0.5, 0.5}).amsgrad(true);
    AdamW optimizer(sharded, options);
    torch::optim::AdamW reference(plain.parameters(), options);
    for (std::uint64_t step = 0; step < 5; ++step) {
      const auto closure = [step](const TestModel& each) {
        return [&each, step] {
          each.zero_grad();
          at::Tensor loss = each.loss({step}) / static_cast<double>(1 + (step * step));
          loss.backward();
          return loss;
        };
      };
      EXPECT_TRUE(is_close(optimizer.step(closure(model)), reference.step(closure(plain)), 1e-9));
    }
    expect_same_weights(model, plain);
  });
}

TEST(Schedules, WarmUpAndThenFall) {
  const Schedule cosine = cosine_schedule(4, 14, 0.1);
  EXPECT_DOUBLE_EQ(cosine(0), 0.25);
  EXPECT_DOUBLE_EQ(cosine(3), 1);
  EXPECT_DOUBLE_EQ(cosine(4), 1);
  EXPECT_DOUBLE_EQ(cosine(9), 0.55);
  EXPECT_DOUBLE_EQ(cosine(14), 0.1);
  EXPECT_DOUBLE_EQ(cosine(99), 0.1);
  EXPECT_DOUBLE_EQ(warmup_schedule(0)(0), 1);
  EXPECT_THROW(warmup_schedule(-1), Error);
}

}  // namespace
}  // namespace lockstep::testing
