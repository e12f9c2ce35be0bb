// The gradient path under every way of calling autograd.

#include <ATen/ops/arange.h>
#include <ATen/ops/embedding.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

#include <cmath>
#include <limits>

#include <torch/autograd.h>
#include <thread>
#include "lockstep/join/join.h"
#include "lockstep/tests/support/ranks.h"
#include "lockstep/tests/support/scenario.h"

namespace lockstep::testing {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

// Makes some backwards on a model. `seed` differs between ranks and steps.
using Backwards = std::function<void(const TestModel&, std::uint64_t seed)>;

// Three steps of plain backwards, whose gradients are averaged over the ranks.
void check(const Backwards& backwards, const ModelFactory& factory = make_reusing) {
  on_ranks(2, [&](const World& world) {
    for (const OptimizerKind kind : {OptimizerKind::kSgd, OptimizerKind::kAdamW}) {
      const auto [plain, model, sharded] = make_twins(world, factory);
      const auto reference = make_reference_optimizer(kind, plain);
      Optimizer optimizer = make_optimizer(kind, sharded);
      for (int step = 0; step < 3; ++step) {
        reference->zero_grad();
        for (int rank = 0; rank < 2; ++rank) backwards(plain, (100 * step) + (10 * rank));
        for (const at::Tensor& parameter : plain.parameters()) {
          if (parameter.grad().defined()) parameter.mutable_grad() = parameter.grad().detach() / 2;
        }
        reference->step();
        backwards(model, (100 * step) + (10 * world.rank()));
        EXPECT_EQ(sharded.stats().gathered_bytes, 0);
        EXPECT_EQ(sharded.stats().unreduced_bytes, 0);
        optimizer.step();
      }
      expect_same_weights(model, plain);
    }
  });
}

TEST(Gradients, TwoForwardsAndThenTwoBackwardsInEitherOrder) {
  for (const bool reversed : {false, true}) {
    check([=](const TestModel& model, std::uint64_t seed) {
      at::Tensor first = model.loss({seed});
      at::Tensor second = model.loss({seed + 1});
      if (reversed) std::swap(first, second);
      first.backward();
      second.backward();
    });
  }
}

TEST(Gradients, ARetainedGraph) {
  check([](const TestModel& model, std::uint64_t seed) {
    const at::Tensor loss = model.loss({seed});
    loss.backward({}, /*retain_graph=*/true);
    loss.backward();
  });
}

TEST(Gradients, ChosenInputsOnly) {
  check([](const TestModel& model, std::uint64_t seed) {
    model.loss({seed}).backward({}, {}, false, std::vector{model.parameter("middle.weight")});
  });
}

TEST(Gradients, APenaltyOnTheGradient) {
  check([](const TestModel& model, std::uint64_t seed) {
    const auto gradients =
        torch::autograd::grad({model.loss({seed})}, model.parameters(), {}, true, true);
    gradients.front().square().sum().backward();
  });
}

TEST(Gradients, AParameterHookChangesTheGradient) {
  const auto hooked = [](const TestModel& model, std::uint64_t seed) {
    const at::Tensor weight = model.parameter("last.weight");
    const unsigned hook = weight.register_hook([](const at::Tensor& grad) { return grad * 3; });
    model.loss({seed}).backward();
    weight.remove_hook(hook);
  };
  check(hooked);
}

TEST(Gradients, ASparseGradient) {
  check(
      [](const TestModel& model, std::uint64_t seed) {
        const at::Tensor weight = model.parameter("0.weight");
        const at::Tensor rows = random_values({5, 8}, seed).argmax(1).to(weight.device());
        // libtorch's AdamW takes only dense gradients.
        const bool sparse = weight.grad().defined() && weight.grad().stride(0) == 0;
        at::embedding(weight, rows, -1, false, sparse).square().sum().backward();
      },
      [] { return make_mlp(); });
}

// Activation checkpointing as users write it, with a backward inside the backward.
struct Recompute : torch::autograd::Function<Recompute> {
  static inline const TestModel* model = nullptr;

  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& gain,
                            std::int64_t seed) {
    context->saved_data["seed"] = seed;
    return model->loss({static_cast<std::uint64_t>(seed)}) + (gain.sum() * 0);
  }
  static std::vector<at::Tensor> backward(torch::autograd::AutogradContext* context,
                                          std::vector<at::Tensor> outputs) {
    const c10::AutoGradMode with_grad(true);
    model->loss({static_cast<std::uint64_t>(context->saved_data["seed"].toInt())})
        .backward(outputs[0]);
    return {at::Tensor(), at::Tensor()};
  }
};

TEST(Gradients, AReentrantBackwardFinishesUnitsTwice) {
  check([](const TestModel& model, std::uint64_t seed) {
    Recompute::model = &model;
    const at::Tensor inner =
        Recompute::apply(model.parameter("last.bias"), static_cast<std::int64_t>(seed));
    (inner + model.loss({seed + 1})).backward();
  });
}

TEST(Gradients, ABackwardThatThrowsDoesNotSpoilTheNext) {
  on_ranks(2, [](const World& world) {
    const auto [plain, model, sharded] = make_twins(world, make_reusing);
    const at::Tensor bias = model.parameter("middle.bias");
    const unsigned hook = bias.register_hook([](const at::Tensor&) { throw Error("from a hook"); });
    EXPECT_THAT([&] { model.loss({1}).backward(); }, throws("from a hook"));
    bias.remove_hook(hook);

    Optimizer optimizer = make_optimizer(OptimizerKind::kSgd, sharded);
    optimizer.zero_grad();
    model.loss({2}).backward();
    optimizer.step();
    plain.loss({2}).backward();
    make_reference_optimizer(OptimizerKind::kSgd, plain)->step();
    expect_same_weights(model, plain);
  });
}

TEST(Gradients, AGraphFromBeforeAStepRefusesToRun) {
  on_ranks(2, [](const World& world) {
    const auto [plain, model, sharded] = make_twins(world, make_reusing);
    Optimizer optimizer = make_optimizer(OptimizerKind::kAdamW, sharded);
    const at::Tensor stale = model.loss({1});
    model.loss({2}).backward();
    optimizer.step();
    EXPECT_THAT([&] { stale.backward(); }, throws("modified by an inplace operation"));
  });
}

TEST(Gradients, TheModulesZeroGradClearsThem) {
  for (const bool set_to_none : {true, false}) {
    on_ranks(2, [=](const World& world) {
      const auto [plain, model, sharded] = make_twins(world, make_reusing);
      Optimizer optimizer = make_optimizer(OptimizerKind::kSgd, sharded);
      const auto reference = make_reference_optimizer(OptimizerKind::kSgd, plain);
      for (std::uint64_t step = 0; step < 3; ++step) {
        for (const TestModel* each : {&plain, &model}) {
          each->loss({step + 50 + world.rank()}).backward();
          each->zero_grad(set_to_none);
          each->loss({step}).backward();
        }
        reference->step();
        optimizer.step();
      }
      expect_same_weights(model, plain);
    });
  }
}

TEST(Gradients, TwoOptimizersStepTheirOwnParameters) {
  on_ranks(3, [](const World& world) {
    const auto [plain, model, sharded] = make_twins(world, make_reusing);
    const auto reference = make_reference_optimizer(OptimizerKind::kSgd, plain);
    // The first steps matrices, which share their flats with the second's biases.
    Optimizer both = make_optimizer(OptimizerKind::kSgd, sharded);
    Optimizer first = make_optimizer(OptimizerKind::kSgd, sharded, both.param_groups()[0].params());
    Optimizer second =
        make_optimizer(OptimizerKind::kSgd, sharded, both.param_groups()[1].params());
    for (std::uint64_t step = 0; step < 3; ++step) {
      reference->zero_grad();
      (plain.loss({step}) / 3).backward();
      reference->step();
      sharded.backward(model.loss({step}), 3);
      first.step();
      second.step();
    }
    expect_same_weights(model, plain);
  });
}

TEST(Gradients, WeightsDoNotPileUpOnParametersThatNoBackwardReaches) {
  on_ranks(2, [](const World& world) {
    const auto [plain, model, sharded] = make_twins(world, [] { return make_mlp(); });
    const auto train = [&](const std::string& name) {
      const std::vector only{model.parameter(name)};
      sharded.backward(only[0].square().sum(), 1);
      make_optimizer(OptimizerKind::kSgd, sharded, only).step();
      plain.zero_grad();
      plain.parameter(name).square().sum().backward();
      make_reference_optimizer(OptimizerKind::kSgd, plain)->step();
    };
    for (const char* name : {"0.weight", "0.weight", "2.weight"}) train(name);
    expect_same_weights(model, plain);
  });
}

TEST(Gradients, ASecondModelThatOneRankReachesGetsItsShareOfTheMean) {
  on_ranks(2, [](const World& world) {
    for (const bool weighted : {false, true}) {
      const Twins trunk = make_twins(world, [] { return make_mlp(); });
      const Twins head = make_twins(world, make_reusing);
      Optimizer of_trunk = make_optimizer(OptimizerKind::kSgd, trunk.sharded);
      Optimizer of_head = make_optimizer(OptimizerKind::kSgd, head.sharded);
      // In the first step no rank reaches the head, which must not dilute the second.
      for (std::uint64_t step = 0; step < 3; ++step) {
        const auto loss = [&](TestModel Twins::* side, int rank) {
          const at::Tensor own = (trunk.*side).loss({step + rank});
          return rank == 0 && step > 0 ? own + (head.*side).loss({step}) : own;
        };
        trunk.sharded.backward(trunk.model.loss({}), 100);  // Nor must one that is dropped.
        of_trunk.zero_grad();
        const at::Tensor mine = loss(&Twins::model, world.rank());
        weighted ? trunk.sharded.backward(mine, 2 + world.rank()) : mine.backward();
        of_trunk.step();
        if (step > 0) of_head.step();
        ((loss(&Twins::plain, 0) + loss(&Twins::plain, 1)) / (weighted ? 5 : 2)).backward();
        for (const Twins* each : {&trunk, &head}) {
          make_reference_optimizer(OptimizerKind::kSgd, each->plain)->step();
          each->plain.zero_grad();
        }
      }
      expect_same_weights(trunk.model, trunk.plain);
      expect_same_weights(head.model, head.plain);
    }
  });
}

TEST(Gradients, ModelsWithLossesOfTheirOwnKeepTheirOwnWeights) {
  on_ranks(2, [](const World& world) {
    const auto first = make_twins(world, make_reusing);
    const auto second = make_twins(world, make_reusing);
    first.sharded.backward(first.model.parameter("last.bias").sum(), 2);
    second.sharded.backward(second.model.parameter("last.bias").sum(), 4);
    EXPECT_EQ(first.sharded.full_gradient(first.model.parameter("last.bias"))[0].item<double>(),
              0.5);
    EXPECT_EQ(second.sharded.full_gradient(second.model.parameter("last.bias"))[0].item<double>(),
              0.25);
  });
}

TEST(Gradients, AnEmbeddingsGradientLooksDenseToWhoeverSeesIt) {
  check(
      [](const TestModel& model, std::uint64_t seed) {
        const at::Tensor table = model.parameter("0.weight");
        const at::Tensor rows =
            at::arange(4, table.options().dtype(at::kLong).requires_grad(false));
        const auto loss = [&] { return at::embedding(table, rows, /*padding_idx=*/2).sin().sum(); };
        EXPECT_FALSE(torch::autograd::grad({loss()}, {table})[0].is_sparse());
        loss().backward();
        if (seed < 200) return;
        const unsigned hook =
            table.register_hook([](const at::Tensor& grad) { return grad.cos(); });
        loss().backward();
        table.remove_hook(hook);
      },
      [] { return make_mlp(); });
}

// Gives two elements that lie on different ranks' shards these gradients.
void backward_of(const TestModel& model, double first, double last) {
  const at::Tensor weight = model.parameter("0.weight");
  (weight[0][0] * first + weight[-1][-1] * last).backward();
}

TEST(Clipping, ReturnsTheGlobalNormAndSkipsAStepThatIsNotFinite) {
  on_ranks(2, [](const World& world) {
    for (const OptimizerKind kind : {OptimizerKind::kSgd, OptimizerKind::kAdamW}) {
      const auto [plain, model, sharded] = make_twins(world, [] { return make_mlp(1, 32); });
      Optimizer optimizer = make_optimizer(kind, sharded);
      backward_of(model, 3, world.rank() == 1 ? kInfinity : 4);
      EXPECT_FALSE(std::isfinite(sharded.clip_grad_norm_(1).item<double>()));
      optimizer.step();
      expect_same_weights(model, plain, 0);

      backward_of(model, 3, 4);
      EXPECT_EQ(sharded.clip_grad_norm_(1).item<double>(), 5);
      EXPECT_NEAR(sharded.clip_grad_norm_(kInfinity).item<double>(), 1, 1e-6);
      optimizer.step();
      backward_of(plain, 3 / (5 + 1e-6), 4 / (5 + 1e-6));
      make_reference_optimizer(kind, plain)->step();
      expect_same_weights(model, plain);
    }
  });
}

TEST(Clipping, OfSomeParametersLeavesTheOthersAlone) {
  on_ranks(2, [](const World& world) {
    for (const OptimizerKind kind : {OptimizerKind::kSgd, OptimizerKind::kAdamW}) {
      const auto [plain, model, sharded] = make_twins(world, [] { return make_mlp(1, 32); });
      for (const TestModel* each : {&plain, &model}) {
        backward_of(*each, 3, 4);
        (each->parameter("0.bias")[0] * 12).backward();
      }
      EXPECT_EQ(sharded.clip_grad_norm_({model.parameter("0.bias")}, 0).item<double>(), 12);
      EXPECT_EQ(sharded.clip_grad_norm_(kInfinity).item<double>(), 5);
      make_optimizer(kind, sharded).step();
      plain.parameter("0.bias").grad().zero_();
      make_reference_optimizer(kind, plain)->step();
      expect_same_weights(model, plain);
    }
  });
}

TEST(Clipping, LaterGradientsAddToTheClippedOnes) {
  on_ranks(2, [](const World& world) {
    const auto [plain, model, sharded] = make_twins(world, [] { return make_mlp(1, 32); });
    backward_of(model, 30, 40);
    sharded.clip_grad_norm_(5);
    backward_of(model, 2, 8);
    EXPECT_NEAR(sharded.clip_grad_norm_(100).item<double>(), 13, 1e-6);
  });
}

TEST(Gradients, WeightedAndPlainBackwardsDoNotMix) {
  expect_all_fail(2, {"Use one kind for a step"}, [](const World& world) {
    const auto [plain, model, sharded] = make_twins(world, make_reusing);
    if (world.rank() == 0) {
      sharded.backward(model.loss({}), 3);
    } else {
      model.loss({}).backward();
    }
    sharded.sync_gradients();
  });
}

TEST(Gradients, ABackwardThatThrowsGivesItsWeightBack) {
  on_ranks(2, [](const World& world) {
    const Twins twins = make_twins(world, [] { return make_mlp(); });
    Optimizer optimizer = make_optimizer(OptimizerKind::kSgd, twins.sharded);
    const auto fail = [&] {
      const at::Tensor loss = twins.model.loss({});
      loss.register_hook([](const at::Tensor& /*gradient*/) { throw Error("out of memory"); });
      EXPECT_THAT([&] { twins.sharded.backward(loss, 3); }, throws("out of memory"));
    };
    if (world.rank() == 1) fail();
    twins.sharded.backward(twins.model.loss({}), 3);
    optimizer.step();
    // Nor does it make the step a weighted one.
    fail();
    (twins.model.loss({}) / 3).backward();
    optimizer.step();
    const auto reference = make_reference_optimizer(OptimizerKind::kSgd, twins.plain);
    for (int step = 0; step < 2; ++step) {
      reference->zero_grad();
      (twins.plain.loss({}) / 3).backward();
      reference->step();
    }
    expect_same_weights(twins.model, twins.plain);
  });
}

TEST(Gradients, ARankWhoseBackwardReachesNoParameterCounts) {
  on_ranks(2, [](const World& world) {
    const Twins twins = make_twins(world, [] { return make_mlp(); });
    twins.plain.loss({}).backward();
    const at::Tensor leaf = at::zeros({}, world.device()).requires_grad_();
    const auto expect_divided_by = [&](double ranks, const std::function<void()>& on_rank_one) {
      twins.sharded.zero_grad();
      if (world.rank() == 0) {
        twins.model.zero_grad();
        twins.model.loss({}).backward();
      } else {
        on_rank_one();
      }
      EXPECT_TRUE(is_close(twins.sharded.full_gradient(twins.model.parameter("0.bias")),
                           twins.plain.parameter("0.bias").grad() / ranks, 1e-12));
    };
    const auto clear = [&] { twins.model.zero_grad(); };
    expect_divided_by(2, [&] { clear(), leaf.backward(); });
    expect_divided_by(1, [&] { leaf.backward(), clear(); });
    expect_divided_by(1, [&] { clear(), torch::autograd::grad({leaf * 2}, {leaf}); });
    expect_divided_by(1, [&] {
      clear();
      std::thread([] { at::zeros({}).requires_grad_().sin().backward(); }).join();
    });
    twins.sharded.zero_grad();
    (world.rank() == 0 ? twins.model.loss({}) : leaf * 2).backward();
    EXPECT_TRUE(is_close(twins.sharded.full_gradient(twins.model.parameter("0.bias")),
                         twins.plain.parameter("0.bias").grad() / 2, 1e-12));

    // Not so a rank that trains something else after its last step, and then joins.
    twins.sharded.zero_grad();
    Join join(world);
    (world.rank() == 0 ? twins.model.loss({}) : leaf * 2).backward();
    if (world.rank() == 0) {
      EXPECT_TRUE(is_close(twins.sharded.full_gradient(twins.model.parameter("0.bias")),
                           twins.plain.parameter("0.bias").grad(), 1e-12));
    }
    join.finish();
  });
}

}  // namespace
}  // namespace lockstep::testing
