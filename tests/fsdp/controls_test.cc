// What users can steer: resharding, prefetching, scopes, dividing and the collectives themselves.

#include <atomic>

#include "lockstep/join/join.h"
#include "lockstep/tests/support/ranks.h"
#include "lockstep/tests/support/scenario.h"

namespace lockstep::testing {
namespace {

constexpr std::int64_t kUnitBytes = ((64 * 64) + 64) * 8;
using Configure = std::function<void(ShardOptions&)>;

void with_six_units(const std::function<void(const Twins&)>& body,
                    const Configure& configure = {}) {
  on_ranks(2, [&](const World& world) {
    body(make_twins(world, [] { return make_mlp(6, 64); }, configure));
  });
}

std::int64_t units_gathered(const Twins& twins) {
  return twins.sharded.stats().gathered_bytes / kUnitBytes;
}

TEST(Resharding, AfterForwardCanBeTurnedOffPerUnit) {
  with_six_units(
      [](const Twins& twins) {
        const at::Tensor loss = twins.model.loss({});
        EXPECT_EQ(units_gathered(twins), 2 + 2);
        loss.backward();
        // Only unit 3 is needed again and was not kept.
        EXPECT_EQ(twins.sharded.stats().gathers, 6 + 1);
        EXPECT_EQ(units_gathered(twins), 0);
      },
      [](ShardOptions& options) {
        options.unit_options("[12]", UnitOptions().reshard_after_forward(false));
      });
}

TEST(Resharding, AfterBackwardCanBeTurnedOff) {
  with_six_units(
      [](const Twins& twins) {
        twins.sharded.set_reshard_after_backward(false);
        for (int i = 0; i < 3; ++i) twins.model.loss({}).backward();
        EXPECT_EQ(twins.sharded.stats().gathers, 6);
        twins.sharded.reshard();
        EXPECT_EQ(units_gathered(twins), 0);
      },
      [](ShardOptions& options) { options.reshard_after_forward(false); });
}

TEST(Resharding, ToASmallerGroupKeepsLaterGathersInsideIt) {
  on_ranks(4, [](const World& world) {
    const auto sizes = std::make_shared<std::vector<int>>();
    const auto [plain, model, sharded] = make_twins(
        world, [] { return make_mlp(5, 64); },
        [&](ShardOptions& options) {
          options.reshard_group_size(2).custom_all_gather(
              [sizes](const at::Tensor& whole, const ShardGroup& group) {
                sizes->push_back(group.size());
                group.all_gather(whole);
              });
        });
    model.loss({}).backward();
    EXPECT_THAT(*sizes, ::testing::ElementsAre(4, 4, 4, 4, 4, 2, 2));
    EXPECT_GE(sharded.stats().resharded_bytes, 5 * kUnitBytes / 2);
  });
}

TEST(Prefetch, ChosenByTheUserNeedsNoHistoryAndMayExceedTheBudget) {
  with_six_units([](const Twins& twins) {
    twins.sharded.set_forward_prefetch("0", {"1", "2", "3"});
    twins.sharded.set_backward_prefetch("4", {"3", "2"});
    EXPECT_THAT([&] { twins.sharded.set_forward_prefetch("0", {"9"}); }, throws("no unit at '9'"));
    const at::Tensor loss = twins.model.loss({});
    EXPECT_EQ(twins.sharded.stats().prefetches, 3);
    EXPECT_EQ(twins.sharded.stats().peak_gathered_bytes, 4 * kUnitBytes);
    loss.backward();
    EXPECT_EQ(twins.sharded.stats().prefetches, 3 + 2);
    twins.plain.loss({}).backward();
    EXPECT_TRUE(is_close(twins.sharded.full_gradient(twins.model.parameter("0.weight")),
                         twins.plain.parameter("0.weight").grad(), 1e-12));
  });
}

TEST(Scopes, AnAsynchronousUnshardOpensOnceItIsWaitedFor) {
  with_six_units([](const Twins& twins) {
    const at::Tensor weight = twins.model.parameter("3.weight");
    UnshardScope scope = twins.sharded.unshard_async({weight});
    EXPECT_EQ(twins.sharded.stats().gathers, 1);
    EXPECT_THAT([&] { weight.data_ptr(); }, throws("unshard"));
    scope.wait();
    EXPECT_NE(weight.data_ptr(), nullptr);
    EXPECT_TRUE(is_close(weight, twins.plain.parameter("3.weight")));
  });
}

TEST(Scopes, KeepingGatheredSparesARolloutItsGathersAndSurvivesAStep) {
  with_six_units([](const Twins& twins) {
    Optimizer optimizer = make_optimizer(OptimizerKind::kSgd, twins.sharded);
    {
      const KeepGatheredScope scope = twins.sharded.keep_gathered();
      for (std::uint64_t token = 0; token < 4; ++token) twins.model.loss({token});
      twins.model.loss({}).backward();
      EXPECT_EQ(twins.sharded.stats().gathers, 6);
      optimizer.step();
      twins.plain.loss({}).backward();
      make_reference_optimizer(OptimizerKind::kSgd, twins.plain)->step();
      EXPECT_TRUE(is_close(twins.model.loss({}), twins.plain.loss({}), 1e-9));
      EXPECT_EQ(units_gathered(twins), 6);
    }
    EXPECT_EQ(units_gathered(twins), 2);
  });
}

TEST(Ignored, ParametersStayOrdinaryAndLocal) {
  on_ranks(2, [](const World& world) {
    const TestModel model = make_mlp();
    model.move_to(world.device());
    const at::Tensor bias = model.parameter("1.bias");
    bias.detach().fill_(world.rank());
    const ShardedModel sharded =
        fully_shard(*model.module, world, ShardOptions(model.units).ignored_parameters({bias}));
    EXPECT_EQ(sharded.parameters().size(), 5);
    (model.loss({}) * 0 + bias.sum() * (1 + world.rank())).backward();
    EXPECT_EQ(bias[0].item<double>(), world.rank());
    EXPECT_EQ(bias.grad()[0].item<double>(), 1 + world.rank());
  });
}

TEST(FullGradient, IsWhatTheStepWouldUseEvenWithAJoinedRank) {
  on_ranks(3, [](const World& world) {
    const auto [plain, model, sharded] = make_twins(world, [] { return make_mlp(2, 32); });
    Join join(world);
    if (world.rank() > 0) {
      const at::Tensor weight = model.parameter("1.weight");
      EXPECT_FALSE(sharded.full_gradient(weight).defined());
      model.loss({}).backward();
      plain.loss({}).backward();
      const at::Tensor expected = plain.parameter("1.weight").grad();
      EXPECT_TRUE(is_close(sharded.full_gradient(weight), expected, 1e-12));
      sharded.set_gradient_divide_factor(8);
      EXPECT_TRUE(is_close(sharded.full_gradient(weight), expected / 4, 1e-12));
      sharded.clip_grad_norm_({weight}, 1e-3);
      EXPECT_NEAR(sharded.full_gradient(weight).norm().item<double>(), 1e-3, 1e-7);
    }
    join.finish();
  });
}

TEST(CustomCollectives, ReplaceTheBuiltInOnes) {
  on_ranks(3, [](const World& world) {
    const auto calls = std::make_shared<std::atomic<int>>(0);
    const Configure configure = [&](ShardOptions& options) {
      // The hook undoes the doubling, so leaving out either would show.
      options
          .custom_reduce_scatter([](const at::Tensor& whole, const ShardGroup& group) {
            group.all_reduce(whole.mul_(2));
          })
          .reduce_hook([calls](const at::Tensor& mine, const ShardGroup& /*group*/) {
            ++*calls;
            mine.div_(2);
          });
    };
    const Trained trained = expect_parity(
        world, {.model = make_gpt, .epochs = {make_epoch({3, 0, 2})}, .configure = configure});
    EXPECT_EQ(*calls, trained.sharded.stats().reduces);
    EXPECT_GT(*calls, 0);
  });
}

TEST(CustomCollectives, ThatThrowFailTheWorld) {
  expect_all_fail(2, {"rank 1 failed: out of luck"}, [](const World& world) {
    const Twins twins = make_twins(world, make_gpt, [](ShardOptions& options) {
      options.custom_all_gather([](const at::Tensor& whole, const ShardGroup& group) {
        if (group.rank() == 1) throw Error("out of luck");
        group.all_gather(whole);
      });
    });
    twins.model.loss({});
  });
}

TEST(Summary, ListsUnitsDtypesAndBytes) {
  with_six_units(
      [](const Twins& twins) {
        EXPECT_THAT(twins.sharded.summary(),
                    ::testing::ContainsRegex(
                        "ZeRO-3 .shards: 2, replicas: 1.\nunit .*\n"
                        "0 to 4 .5, each. +4160 +Double +Double +Double +33280 +16640\n"
                        "5 +4160 +Float +Float +Double +16896 +16896\n"
                        "total +24960 +183296 +100096\n"));
      },
      [](ShardOptions& options) {
        options.unit_options(
            "5", UnitOptions().mixed_precision(MixedPrecisionPolicy().param_dtype(at::kFloat)));
      });
}

}  // namespace
}  // namespace lockstep::testing
