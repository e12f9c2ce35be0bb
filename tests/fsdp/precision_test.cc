// Mixed precision and loss scaling.

#include <torch/torch.h>

#include <limits>

#include "lockstep/lockstep.h"
#include "lockstep/tests/support/autocast.h"
#include "lockstep/tests/support/ranks.h"
#include "lockstep/tests/support/scenario.h"

namespace lockstep::testing {
namespace {

namespace nn = torch::nn;

MixedPrecisionPolicy in(at::ScalarType dtype) { return MixedPrecisionPolicy().param_dtype(dtype); }

struct Mixed : nn::Module {
  at::Tensor forward(const at::Tensor& x) {
    calls += 1;
    const at::Tensor sequence = std::get<0>(gru(norm(first(x)).view({-1, 2, 8}))).flatten(0, 1);
    return last(sequence * frequencies.cos()).index_select(1, order) * gain;
  }

  nn::Linear first = register_module("first", nn::Linear(8, 8));
  nn::BatchNorm1d norm = register_module("norm", nn::BatchNorm1d(8));
  nn::GRU gru = register_module("gru", nn::GRU(8, 8));
  nn::Linear last = register_module("last", nn::Linear(8, 8));
  at::Tensor gain = register_parameter("gain", torch::ones({}));
  at::Tensor order = register_parameter("order", torch::randperm(8), /*requires_grad=*/false);
  at::Tensor frequencies = register_buffer("frequencies", torch::arange(8.0F) * 1000.001F);
  at::Tensor calls = register_buffer("calls", torch::full({}, (1 << 24) + 1, at::kLong));
};

TEST(Precision, BuffersAndIntegersKeepTheirDtypeAndPrecision) {
  on_ranks(2, [](const World& world) {
    for (const bool autocast : {false, true}) {
      torch::manual_seed(1);
      Mixed plain;
      plain.to(world.device());
      torch::manual_seed(1);
      Mixed model;
      const ShardedModel sharded = fully_shard(
          model, world, ShardOptions().units_named("*").mixed_precision(in(at::kBFloat16)));
      const at::Tensor x = torch::randn({16, 8}).to(world.device());
      at::Tensor y;
      {
        const auto scope = autocast ? std::make_optional<Autocast>(world.device()) : std::nullopt;
        y = model.forward(x);
      }
      const at::Tensor expected = plain.forward(x);
      EXPECT_EQ(y.scalar_type(), at::kBFloat16);
      EXPECT_TRUE(is_close(y, expected, 0.02));
      EXPECT_TRUE(is_close(model.frequencies, plain.frequencies));
      EXPECT_EQ(model.calls.item<std::int64_t>(), (1 << 24) + 2);
      EXPECT_EQ(model.order.scalar_type(), at::kLong);
      EXPECT_EQ(model.norm->running_var.scalar_type(), at::kFloat);
      EXPECT_TRUE(is_close(model.norm->running_var, plain.norm->running_var, 1e-3));

      y.to(at::kFloat).square().mean().backward();
      expected.square().mean().backward();
      const at::Tensor gradient = sharded.full_gradient(model.first->weight);
      const at::Tensor exact = plain.first->weight.grad();
      EXPECT_EQ(gradient.scalar_type(), at::kFloat);
      EXPECT_LT(((gradient - exact).norm() / exact.norm()).item<double>(), 0.05);
    }
  });
}

TEST(Precision, EachUnitHasItsOwnPolicy) {
  on_ranks(2, [](const World& world) {
    nn::Sequential model(nn::Linear(4, 4), nn::Linear(4, 4), nn::Linear(4, 4));
    const ShardedModel sharded = fully_shard(
        *model, world,
        ShardOptions()
            .units_named("*")
            .mixed_precision(in(at::kBFloat16))
            .unit_options("1",
                          UnitOptions().mixed_precision(in(at::kHalf).output_dtype(at::kDouble)))
            .unit_options(
                "2", UnitOptions().mixed_precision(in(at::kBFloat16).cast_forward_inputs(false))));
    const at::Tensor x = torch::ones({1, 4}, world.device());
    const auto layer = [&](int i) { return model[i]->as<nn::Linear>(); };
    EXPECT_EQ(layer(0)->forward(x).scalar_type(), at::kBFloat16);
    EXPECT_EQ(layer(1)->weight.scalar_type(), at::kHalf);
    EXPECT_EQ(layer(1)->forward(x).scalar_type(), at::kDouble);
    EXPECT_THAT([&] { layer(2)->forward(x); }, throws("dtype"));
  });
}

TEST(Precision, MastersKeepUpdatesThatTheParameterCannotShow) {
  on_ranks(2, [](const World& world) {
    for (const bool by_policy : {true, false}) {
      nn::Linear model(4, 4);
      nn::init::ones_(model->weight);
      if (!by_policy) model->to(at::kBFloat16);
      const ShardedModel sharded = fully_shard(
          *model, world,
          ShardOptions().mixed_precision(by_policy ? in(at::kBFloat16) : MixedPrecisionPolicy()));
      auto optimizer = Optimizer::wrap<torch::optim::SGD>(sharded, torch::optim::SGDOptions(1e-4));
      for (int step = 0; step < 3; ++step) {
        model->weight.sum().backward();
        optimizer.step();
      }
      model->weight.detach().lerp_(torch::zeros_like(model->weight.detach()), 1e-4);
      EXPECT_TRUE(is_close(model->weight, torch::ones({4, 4})));
      EXPECT_TRUE(
          is_close(sharded.full_parameter(model->weight), torch::full({4, 4}, 0.9996), 1e-6));
    }
  });
}

TEST(Precision, AnOutputDtypeAppliesToEmbeddingsAndInsideRecomputation) {
  on_ranks(2, [](const World& world) {
    nn::Embedding embed(5, 4);
    nn::Linear frozen(4, 4);
    const nn::ModuleList model(embed, frozen);
    const ShardedModel sharded =
        fully_shard(*model.ptr(), world,
                    ShardOptions().mixed_precision(in(at::kBFloat16).output_dtype(at::kFloat)));
    const auto block = [&](const at::Tensor& x) {
      at::Tensor shift;
      {
        const torch::NoGradGuard no_grad;
        shift = frozen(x);
      }
      return x + shift;
    };
    const at::Tensor y = recompute(block, embed(torch::arange(5, world.device())));
    EXPECT_EQ(y.scalar_type(), at::kFloat);
    y.sum().backward();
    EXPECT_TRUE(is_close(sharded.full_gradient(embed->weight), torch::ones({5, 4})));
  });
}

TEST(Precision, AHalfParameterThatWasShardedFrozenRefusesToTrain) {
  on_ranks(1, [](const World& world) {
    nn::Linear model(4, 4);
    model->to(at::kBFloat16);
    model->bias.set_requires_grad(false);
    const ShardedModel sharded = fully_shard(*model, world);
    model->bias.set_requires_grad(true);
    EXPECT_THAT([&] { model->bias.sum().backward(); }, throws("'bias' was frozen"));
  });
}

TEST(Precision, GradientsAccumulateInFloatUnderEveryStrategy) {
  on_ranks(2, [](const World& world) {
    constexpr int kBackwards = 300;  // In bf16, the sum would stop at 256.
    const auto gradient = [&](Strategy strategy, bool syncs, const MixedPrecisionPolicy& policy) {
      nn::Linear model(4, 4);
      const ShardedModel sharded =
          fully_shard(*model, world, ShardOptions().strategy(strategy).mixed_precision(policy));
      sharded.set_requires_gradient_sync(syncs);
      for (int i = 0; i < kBackwards; ++i) model->bias.sum().backward();
      return sharded.full_gradient(model->bias);
    };
    const at::Tensor expected = torch::full({4}, kBackwards);
    for (const auto& policy : {in(at::kBFloat16), in(at::kBFloat16).reduce_dtype(at::kBFloat16)}) {
      EXPECT_TRUE(is_close(gradient(Strategy::kZero1, true, policy), expected));
      EXPECT_TRUE(is_close(gradient(Strategy::kZero3, false, policy), expected));
    }
  });
}

TEST(Precision, SumsOverRanksAndOverAnEmbeddingsRowsAreInFloat) {
  on_ranks(2, [](const World& world) {
    nn::Embedding model(2, 1);
    const ShardedModel sharded =
        fully_shard(*model, world, ShardOptions().mixed_precision(in(at::kBFloat16)));
    (model->weight.sum() * (world.rank() == 0 ? 256 : 1)).backward();
    EXPECT_TRUE(is_close(sharded.full_gradient(model->weight), torch::full({2, 1}, 128.5)));
    if (!world.device().is_cpu()) return;  // There, libtorch sums the rows.
    sharded.zero_grad();
    model(torch::zeros({301}, at::kLong)).sum().backward();
    EXPECT_EQ(sharded.full_gradient(model->weight)[0].item<double>(), 301);
  });
}

TEST(Precision, AHalfReductionDoesNotOverflow) {
  on_ranks(3, [](const World& world) {
    nn::Linear model(4, 4);
    const ShardedModel sharded = fully_shard(
        *model, world, ShardOptions().mixed_precision(in(at::kHalf).reduce_dtype(at::kHalf)));
    (model->bias.to(at::kFloat).sum() * 49152).backward();
    EXPECT_TRUE(is_close(sharded.full_gradient(model->bias), torch::full({4}, 49152), 0.01));
  });
}

TEST(Precision, AHalfReductionLosesNothingThatOneRankKeeps) {
  on_ranks(4, [](const World& world) {
    // Subnormal in fp16, beside one that is near its limit.
    const at::Tensor gradient = torch::linspace(1e-7, 1e-6, 512)
                                    .index_fill(0, torch::zeros({1}, at::kLong), 6e4)
                                    .to(at::kHalf)
                                    .to(world.device(), at::kFloat);
    for (const int replicas : {1, 2, 4}) {
      nn::Linear model(1, 512);
      const ShardedModel sharded =
          fully_shard(*model, world,
                      ShardOptions()
                          .mesh(Mesh(world, {{"replicate", replicas}, {"shard"}}))
                          .mixed_precision(in(at::kHalf).reduce_dtype(at::kHalf)));
      (model->bias.to(at::kFloat) * gradient).sum().backward();
      EXPECT_TRUE(is_close(sharded.full_gradient(model->bias), gradient));
    }
  });
}

TEST(GradScaler, AllRanksSkipBackOffAndGrowTogetherEvenWhenJoined) {
  on_ranks(3, [](const World& world) {
    nn::Linear model(32, 32);
    nn::init::zeros_(model->weight);
    const ShardedModel sharded =
        fully_shard(*model, world, ShardOptions().mixed_precision(in(at::kHalf)));
    auto optimizer = Optimizer::wrap<torch::optim::SGD>(sharded, torch::optim::SGDOptions(1));
    GradScaler scaler(world, GradScalerOptions().init_scale(1024).growth_interval(2));
    std::vector<double> scales;
    Join join(world);
    for (int step = 0; step < (world.rank() == 0 ? 0 : 4); ++step) {
      // In step 1, one element of rank 0's shard overflows, on rank 2 alone.
      const double first = step == 1 && world.rank() == 2 ? 100 : 0;
      const at::Tensor weight = model->weight.to(at::kFloat);
      scaler.scale(weight.sum() + weight[0][0] * first).backward();
      if (step == 3) {
        scaler.unscale_(optimizer);
        EXPECT_THAT([&] { scaler.unscale_(optimizer); }, throws("already"));
        EXPECT_DOUBLE_EQ(sharded.clip_grad_norm_(1000).item<double>(), 32);
      }
      scaler.step(optimizer);
      scaler.update();
      scales.push_back(scaler.get_scale().item<double>());
    }
    join.finish();
    if (world.rank() > 0) {
      EXPECT_THAT(scales, ::testing::ElementsAre(1024, 512, 512, 1024));
    }
    EXPECT_EQ(scaler.get_scale().item<double>(), 1024);
    EXPECT_TRUE(is_close(model->weight, torch::full({32, 32}, -3)));
  });
}

}  // namespace
}  // namespace lockstep::testing
