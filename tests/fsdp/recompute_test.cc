// Recomputation, against the same function without it.

#include <ATen/CPUGeneratorImpl.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/torch.h>

#include <torch/csrc/jit/api/module.h>
#include <atomic>
#include <set>
#include "lockstep/lockstep.h"
#include "lockstep/tests/support/autocast.h"
#include "lockstep/tests/support/ranks.h"
#include "lockstep/tests/support/scenario.h"

namespace lockstep::testing {
namespace {

namespace nn = torch::nn;

TEST(Recompute, ReplaysRandomNumbersAndAutocast) {
  on_ranks(1, [](const World& world) {
    nn::Sequential block(nn::Linear(8, 8), nn::Dropout(0.5), nn::Linear(8, 8));
    block->to(world.device());
    const auto run = [&](bool recomputes) {
      torch::manual_seed(2);
      block->zero_grad();
      // The input needs no gradient, as below frozen layers.
      at::Tensor y = torch::ones({4, 8}, world.device());
      {
        const Autocast autocast(world.device());
        const auto forward = [&](const at::Tensor& x) { return block->forward(x); };
        y = recomputes ? recompute(forward, y) : forward(y);
      }
      const at::Tensor between = torch::rand({}, world.device());
      y.to(at::kFloat).square().sum().backward();
      return torch::cat({block->parameters()[0].grad().flatten(), between.view({1}),
                         torch::rand({1}, world.device())});
    };
    EXPECT_TRUE(is_close(run(true), run(false)));
  });
}

// Its output depends on a buffer that it changes, as with a spectral norm.
struct Stateful : nn::Module {
  at::Tensor forward(const at::Tensor& x) {
    const at::Tensor y = norm(linear(x)) * gain.clone();
    gain.add_(1);
    {
      const torch::NoGradGuard no_grad;
      calls.add_(1);
    }
    return y.clone().relu_();
  }

  nn::Linear linear = register_module("linear", nn::Linear(4, 4));
  nn::BatchNorm1d norm = register_module("norm", nn::BatchNorm1d(4));
  at::Tensor gain = register_buffer("gain", torch::ones({4}));
  at::Tensor calls = register_parameter("calls", torch::zeros({}), /*requires_grad=*/false);
};

TEST(Recompute, WhatIsWrittenInPlaceChangesOnce) {
  on_ranks(2, [](const World& world) {
    torch::manual_seed(1);
    Stateful plain;
    plain.to(world.device());
    torch::manual_seed(1);
    Stateful model;
    const ShardedModel sharded = fully_shard(model, world, ShardOptions().units_named("*"));
    const at::Tensor x = torch::randn({8, 4}).to(world.device());
    const auto once = [&](const at::Tensor& input) { return model.forward(input); };
    const auto nested = [&](const at::Tensor& input) { return recompute(once, once(input)); };
    const at::Tensor y = recompute(nested, recompute(once, x));
    const at::Tensor expected = plain.forward(plain.forward(plain.forward(x)));
    y.square().mean().backward();
    expected.square().mean().backward();
    EXPECT_TRUE(
        is_close(sharded.full_gradient(model.linear->weight), plain.linear->weight.grad(), 1e-4));
    for (std::size_t i = 0; i < plain.buffers().size(); ++i) {
      EXPECT_TRUE(is_close(model.buffers()[i], plain.buffers()[i], 1e-6)) << i;
    }
    EXPECT_EQ(model.calls.clone().item<int>(), 3);
  });
}

TEST(Recompute, ACacheThatIsFilledOnFirstUseStaysFilled) {
  on_ranks(1, [](const World& /*world*/) {
    const at::Tensor x = torch::ones({3}, torch::requires_grad());
    const at::Tensor cache = torch::zeros({3});
    bool is_filled = false;
    const auto function = [&](const at::Tensor& input) {
      if (!std::exchange(is_filled, true)) cache.fill_(2);
      std::vector<float> scratch(3, 1);
      return input * cache * torch::from_blob(scratch.data(), {3}).mul_(3).clone();
    };
    recompute(function, x).sum().backward();
    EXPECT_TRUE(is_close(x.grad(), torch::full({3}, 6)));
    EXPECT_TRUE(is_close(cache, torch::full({3}, 2)));
  });
}

TEST(Recompute, KeepsNoActivationsAndTakesSeveralTensors) {
  on_ranks(1, [](const World& /*world*/) {
    const at::Tensor x = torch::ones({3}, torch::requires_grad());
    std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> activation;
    const auto function = [&](const std::vector<at::Tensor>& inputs) {
      EXPECT_FALSE(inputs[1].defined());
      const at::Tensor hidden = inputs[0].exp();
      activation = hidden.storage().getWeakStorageImpl();
      return std::vector{hidden.sin(), inputs[0].argmax(), hidden * inputs[2]};
    };
    const std::vector<at::Tensor> outputs =
        recompute(function, {x, at::Tensor(), torch::full({}, 2)});
    EXPECT_TRUE(activation->expired());

    EXPECT_THAT([] { recompute([](const at::Tensor& t) { return t.add_(1); }, torch::ones({1})); },
                throws("in place"));
    outputs[2].sum().backward();
    EXPECT_TRUE(is_close(x.grad(), x.exp() * 2));
  });
}

at::Tensor leaf(const World& world, at::IntArrayRef sizes, std::uint64_t seed) {
  return random_values(sizes, seed).to(world.device()).requires_grad_();
}

TEST(Recompute, IsPartOfTheOneBackwardAndSoServesEveryKind) {
  on_ranks(1, [](const World& world) {
    const at::Tensor x = leaf(world, {3, 3}, 1);
    const at::Tensor weight = leaf(world, {3, 3}, 2);
    std::set<int> tasks;
    const auto note_task = [&](const at::Tensor& /*gradient*/) {
      tasks.insert(torch::autograd::get_current_graph_task_id());
    };
    x.register_hook(note_task);
    weight.register_hook(note_task);
    const auto function = [&](const at::Tensor& input) {
      return input.mm(weight).sin().mm(weight).tanh();
    };
    const auto derivatives = [&](const at::Tensor& y) {
      // As a pipeline does: first for the input, and later for the weights.
      const at::Tensor of_input =
          torch::autograd::grad({y.sum()}, {x}, {}, /*retain_graph=*/true)[0];
      const at::Tensor of_weight =
          torch::autograd::grad({y.sum()}, {weight}, {}, true, /*create_graph=*/true)[0];
      return at::cat(
          {of_input, of_weight, torch::autograd::grad({of_weight.square().sum()}, {x})[0]});
    };
    EXPECT_TRUE(is_close(derivatives(recompute(function, x)), derivatives(function(x)), 1e-12));
    tasks.clear();
    recompute(function, x).sum().backward();
    EXPECT_EQ(tasks.size(), 1);
  });
}

TEST(Recompute, ARetainedGraphKeepsNoActivations) {
  on_ranks(1, [](const World& world) {
    std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> activation;
    const at::Tensor y = recompute(
                             [&](const at::Tensor& input) {
                               const at::Tensor hidden = input * 2;
                               activation = hidden.storage().getWeakStorageImpl();
                               return hidden.sin();
                             },
                             leaf(world, {3}, 1))
                             .sum();
    y.backward({}, /*retain_graph=*/true);
    EXPECT_TRUE(activation->expired());
  });
}

TEST(Recompute, RestoresAGeneratorOfTheUsers) {
  on_ranks(1, [](const World& /*world*/) {
    const auto run = [](bool recomputes) {
      const at::Generator generator = at::detail::createCPUGenerator(5);
      const at::Tensor x = torch::ones({4}, torch::requires_grad());
      const auto function = [&](const at::Tensor& input) {
        return input * at::rand({4}, generator);
      };
      const at::Tensor y = recomputes ? recompute(function, x) : function(x);
      const at::Tensor between = at::rand({1}, generator);
      y.sum().backward();
      return at::cat({x.grad(), between, at::rand({1}, generator)});
    };
    EXPECT_TRUE(is_close(run(true), run(false)));
  });
}

// An operator that the tests can count the runs of.
std::atomic<int> squarings = 0;

at::Tensor noisy_square(const at::Tensor& x) {
  ++squarings;
  return x.t().square().t() * at::rand_like(x);
}

TORCH_LIBRARY(recompute_test, library) { library.def("noisy_square", noisy_square); }

at::Tensor call_noisy_square(const at::Tensor& x) {
  return c10::Dispatcher::singleton()
      .findSchemaOrThrow("recompute_test::noisy_square", "")
      .typed<at::Tensor(const at::Tensor&)>()
      .call(x);
}

TEST(Recompute, KeepsChosenResultsButNotTheirArguments) {
  on_ranks(1, [](const World& world) {
    for (const bool changes_result : {false, true}) {
      std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> argument;
      const auto function = [&](const at::Tensor& input) {
        const at::Tensor hidden = input.sin() * 2;
        argument = hidden.storage().getWeakStorageImpl();
        const at::Tensor squared = call_noisy_square(hidden);
        if (changes_result) squared.add_(1);
        const at::Tensor heads = squared.cos().view({1, 2, 2, 3});
        return at::scaled_dot_product_attention(heads, heads, heads) * at::rand_like(heads);
      };
      const auto gradient = [&](bool recomputes) {
        torch::manual_seed(3);
        squarings = 0;
        const at::Tensor x = leaf(world, {4, 3}, 1);
        const auto options = RecomputeOptions().keep(
            {"recompute_test::noisy_square", "scaled_dot_product_attention"});
        const at::Tensor y = recomputes ? recompute(options, function, x) : function(x);
        EXPECT_EQ(argument->expired(), recomputes);
        y.square().sum().backward();
        EXPECT_EQ(squarings, recomputes && changes_result ? 2 : 1);
        return x.grad();
      };
      EXPECT_TRUE(is_close(gradient(true), gradient(false), 1e-12));
    }
  });
}

// The JIT profiles a function's first call, and then differentiates it in a way of its own.
TEST(Recompute, TakesTorchScriptFromItsFirstCall) {
  on_ranks(1, [](const World& /*world*/) {
    for (const int calls_before : {0, 1, 3}) {
      torch::jit::Module script("Script");
      script.define(
          "def forward(self, x):\n  return (((x * x + x).tanh() * x).sigmoid() * x + x).exp() * "
          "x\n");
      const at::Tensor x = random_values({3, 3}, 1).requires_grad_();
      const at::Tensor plain = (((x * x + x).tanh() * x).sigmoid() * x + x).exp() * x;
      const at::Tensor expected = torch::autograd::grad({plain.sum()}, {x})[0];
      for (int call = 0; call < calls_before; ++call) script.forward({x});
      for (int call = 0; call < 3; ++call) {
        const at::Tensor y = recompute(
            [&](const at::Tensor& input) { return script.forward({input}).toTensor(); }, x);
        EXPECT_TRUE(is_close(torch::autograd::grad({y.sum()}, {x})[0], expected, 1e-12))
            << calls_before;
      }
    }
  });
}

TEST(Recompute, WhatCannotBeRepeatedIsRefused) {
  on_ranks(2, [](const World& world) {
    const at::Tensor x = leaf(world, {3, 8}, 1);
    const auto same = [](const at::Tensor& input) { return input; };
    EXPECT_THAT([&] { recompute(RecomputeOptions().keep({"atention"}), same, x); },
                throws("'atention'"));

    int calls = 0;
    const auto fickle = [&](const at::Tensor& input) {
      return ++calls == 1 ? input.sin().sin() : input.sin();
    };
    EXPECT_THAT([&] { recompute(fickle, x * 2).sum().backward(); }, throws("other operators"));

    // It saves as many tensors, of the same shapes.
    const auto swapping = [&](const at::Tensor& input) {
      return ++calls % 2 == 0 ? input.sin() : input.exp();
    };
    EXPECT_THAT([&] { recompute(swapping, x * 2).sum().backward(); }, throws("other operators"));

    const Twins twins = make_twins(world, [] { return make_mlp(1); });
    AdamW optimizer(twins.sharded);
    const at::Tensor stale = recompute(
        [&](const at::Tensor& input) { return input.mm(twins.model.parameter("0.weight")); }, x);
    twins.model.loss({}).backward();
    optimizer.step();
    EXPECT_THAT([&] { stale.sum().backward(); }, throws("or by a step"));
  });
}

}  // namespace
}  // namespace lockstep::testing
