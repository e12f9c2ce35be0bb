#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/jit/api/module.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/serialize.h>
#include <torch/utils.h>

#include "lockstep/lockstep.h"
#include "lockstep/tests/support/ranks.h"
#include "lockstep/tests/support/scenario.h"
#include "lockstep/tests/support/scratch.h"

namespace lockstep::testing {
namespace {

namespace nn = torch::nn;
using Use = std::function<at::Tensor(const at::Tensor& x, const at::Tensor& weight)>;

struct Net : nn::Module {
  Net() { to(at::kDouble); }
  at::Tensor forward(const at::Tensor& x) { return head(second(first(x).tanh())); }

  nn::Linear first = register_module("first", nn::Linear(6, 6));
  nn::Linear second = register_module("second", nn::Linear(6, 4));
  nn::Linear head = register_module("head", nn::Linear(4, 3));
};

const auto kLora = LoraOptions(2, {"first", "second"}).alpha(5).modules_to_save({"head"});

at::Tensor input_on(const World& world) { return random_values({2, 3, 6}, 1).to(world.device()); }

// Seeded, and trained so that the adapters count.
struct Tuned {
  explicit Tuned(const World& world, const LoraOptions& lora = kLora, int seed = 1, int steps = 2)
      : net((torch::manual_seed(seed), std::make_shared<Net>())),
        sharded(fully_shard(*net, world, ShardOptions().lora(lora))),
        optimizer(sharded, torch::optim::AdamWOptions(0.1)),
        checkpointer(world) {
    checkpointer.add("model", sharded);
    checkpointer.add("optimizer", optimizer);
    for (int i = 0; i < steps; ++i) step();
  }
  at::Tensor output() const { return net->forward(input_on(sharded.world())); }
  void step() {
    output().square().sum().backward();
    optimizer.step();
  }

  std::shared_ptr<Net> net;
  ShardedModel sharded;
  AdamW optimizer;
  Checkpointer checkpointer;
};

class Lora : public ScratchTest {};

TEST_F(Lora, AdaptsLibtorchsOwnLayers) {
  expect_parity_on_ranks({.model = make_transformer_encoder,
                          .epochs = {make_epoch({3, 1, 0})},
                          .clip = 0.5,
                          .lora = LoraOptions(3, {"linear1", "self_attn.out_proj", "1.linear2"})
                                      .alpha(2)
                                      .modules_to_save({"norm2"})});
}

TEST_F(Lora, AnyUseOfAWeightSeesTheUpdate) {
  const std::vector<Use> uses = {
      [](const auto& x, const auto& w) { return at::linear(x, w); },
      [](const auto& x, const auto& w) { return at::linear(x[0][0], w.chunk(3)[1]); },
      [](const auto& x, const auto& w) { return x.matmul(w); },
      [](const auto& x, const auto& w) {
        return x[0].slice(1, 0, 3).mm(w.slice(0, 1, 3).slice(1, 2, 5).t());
      },
      [](const auto& x, const auto& w) { return at::addmm(w[0], x[0], w.t(), 2, 3); },
      [](const auto& x, const auto& w) { return w.mm(x[0].t()); },
      [](const auto& x, const auto& w) { return x.matmul(w.mm(w)); },
      [](const auto& x, const auto& w) { return x.matmul(w.slice(1, 0, 6, 2)); },
      [](const auto& x, const auto& w) { return x.slice(2, 0, 4).matmul(w.view({4, 9})); },
      [](const auto& x, const auto& w) { return at::einsum("bti,oi->bto", {x, w}); },
      [](const auto& x, const auto& w) { return x[0].clone().addmm_(x[1], w); },
      [](const auto& x, const auto& w) { return x.matmul(w / w.norm()); },
      [](const auto& x, const auto& w) { return linear_cross_entropy(x, w, x.argmax(-1)); },
      [](const auto& x, const auto& w) {
        return recompute([=](const at::Tensor& in) { return in.matmul(w).sin(); }, x);
      },
      [](const auto& x, const auto& w) {
        return torch::autograd::grad({x.matmul(w).sin().sum()}, {x}, {}, true,
                                     /*create_graph=*/true)[0];
      }};
  on_ranks(2, [&](const World& world) {
    const Tuned tuned(world);
    const auto own = tuned.net->first->named_parameters();
    const auto copy = [&](const char* name) {
      return tuned.sharded.full_parameter(own[name]).clone();
    };
    for (const Use& use : uses) {
      SCOPED_TRACE(&use - uses.data());
      const at::Tensor a = copy("lora_a").requires_grad_();
      const at::Tensor b = copy("lora_b").requires_grad_();
      const at::Tensor x = input_on(world).requires_grad_();
      const at::Tensor same_x = input_on(world).requires_grad_();
      const at::Tensor expected = use(same_x, copy("weight") + (2.5 * a.mm(b).t().contiguous()));
      const at::Tensor actual = use(x, own["weight"]);
      EXPECT_TRUE(is_close(actual, expected, 1e-11));
      tuned.sharded.zero_grad();
      expected.sin().sum().backward();
      actual.sin().sum().backward();
      EXPECT_TRUE(is_close(x.grad(), same_x.grad(), 1e-10));
      EXPECT_TRUE(is_close(tuned.sharded.full_gradient(own["lora_a"]), a.grad(), 1e-10));
      EXPECT_TRUE(is_close(tuned.sharded.full_gradient(own["lora_b"]), b.grad(), 1e-10));
    }
  });
}

TEST_F(Lora, CopiesOfTheModelHaveTheUpdates) {
  on_ranks(3, [&](const World& world) {
    Tuned tuned(world);
    tuned.checkpointer.save(folder_ / "merged", SaveOptions().merge_lora(true));
    export_weights(tuned.sharded, folder_ / "export",
                   ExportOptions().dtype(at::kDouble).files({{"a/b.txt", "c"}}));
    EXPECT_EQ(read_bytes(folder_ / "export/a/b.txt"), "c");
    EXPECT_FALSE(std::filesystem::exists(folder_ / "export/training"));
    for (const char* name : {"merged", "export"}) {
      Net plain;
      const ShardedModel sharded = fully_shard(plain, world);
      load_weights(sharded, folder_ / name);
      EXPECT_TRUE(is_close(plain.forward(input_on(world)), tuned.output(), 1e-12)) << name;
    }
    Tuned resumed(world, kLora, 2);
    resumed.checkpointer.load(folder_ / "merged");
    EXPECT_TRUE(is_close(resumed.output(), tuned.output(), 1e-12));

    Net snapshot;
    tuned.sharded.snapshot_into(snapshot);
    EXPECT_TRUE(is_close(snapshot.forward(input_on(world).cpu()), tuned.output(), 1e-12));
    save_archive(*tuned.net, tuned.sharded, folder_ / "archive.pt");
    const auto archived = std::make_shared<Net>();
    torch::load(archived, (folder_ / "archive.pt").string());
    EXPECT_TRUE(is_close(archived->forward(input_on(world).cpu()), tuned.output(), 1e-12));

    EXPECT_THAT([&] { export_weights(tuned.sharded, folder_ / "export"); },
                throws("exists already"));
    tuned.net->head->bias.detach().fill_(1e6);
    EXPECT_THAT(
        [&] { export_weights(tuned.sharded, folder_ / "half", ExportOptions().dtype(at::kHalf)); },
        throws("not finite"));
    EXPECT_FALSE(std::filesystem::exists(folder_ / "half"));
  });
}

TEST_F(Lora, ACheckpointWithoutFrozenWeightsNeedsTheRightOnes) {
  on_ranks(2, [&](const World& world) {
    Tuned tuned(world);
    Join join(world);
    if (world.rank() == 1)
      tuned.checkpointer.save(folder_ / "slim",
                              SaveOptions().frozen_weights(false).background(true));
    join.finish();
    tuned.checkpointer.save(folder_ / "whole");
    save_adapter(tuned.sharded, folder_ / "adapter");
  });
  EXPECT_FALSE(stored_dtypes(folder_ / "slim").contains("first.weight"));
  EXPECT_EQ(stored_dtypes(folder_ / "whole").at("first.weight"), at::kDouble);
  on_ranks(3, [&](const World& world) {
    Tuned expected(world);
    Tuned other(world, read_adapter_options(folder_ / "slim/adapter"), 2, 0);
    EXPECT_THAT([&] { other.checkpointer.load(folder_ / "slim"); },
                throws("without its frozen weights"));
    load_weights(other.sharded, folder_ / "whole");
    other.step();
    load_adapter(other.sharded, folder_ / "adapter");
    EXPECT_TRUE(is_close(other.output(), expected.output(), 1e-9));
    other.step();
    other.checkpointer.load(folder_ / "slim");
    other.step();
    expected.step();
    EXPECT_TRUE(is_close(other.output(), expected.output(), 1e-9));

    Tuned rescaled(world, LoraOptions(kLora).alpha(2));
    EXPECT_THAT([&] { rescaled.checkpointer.load(folder_ / "whole"); },
                throws("alpha of 2.5 times"));
    EXPECT_THAT([&] { load_weights(rescaled.sharded, folder_ / "whole"); },
                throws("alpha of 2.5 times"));
    EXPECT_THAT([&] { load_adapter(rescaled.sharded, folder_ / "adapter"); },
                throws("rank 2 and alpha 5"));
  });
}

TEST_F(Lora, FrozenWeightsStayInHalfPrecision) {
  on_ranks(1, [](const World& world) {
    nn::Sequential net(nn::Linear(nn::LinearOptions(256, 256).bias(false)));
    net->to(at::kBFloat16);
    const ShardedModel sharded =
        fully_shard(*net, world,
                    ShardOptions()
                        .lora(LoraOptions(1, {"0"}))
                        .mixed_precision(MixedPrecisionPolicy().param_dtype(at::kFloat)));
    EXPECT_EQ(sharded.stats().parameter_bytes, (256 * 256 * 2) + (512 * 4));
  });
}

TEST_F(Lora, AdaptsTorchScript) {
  on_ranks(2, [](const World& world) {
    torch::jit::Module layer("Layer");
    layer.register_parameter("weight", random_values({4, 6}, 2).requires_grad_(), false);
    torch::jit::Module net("Net");
    net.register_module("layer", layer);
    net.define("def forward(self, x):\n  return torch.linear(x, self.layer.weight)\n");
    const ShardedModel sharded =
        fully_shard(net, world, ShardOptions().lora(LoraOptions(2, {"layer"})));
    const std::vector<at::Tensor> all = sharded.parameters();
    all.at(2).detach().fill_(0.5);
    const at::Tensor sum = sharded.full_parameter(all[0]) +
                           sharded.full_parameter(all[1]).mm(sharded.full_parameter(all[2])).t();
    for (int run = 0; run < 4; ++run)
      EXPECT_TRUE(is_close(net.forward({input_on(world)}).toTensor(),
                           at::linear(input_on(world), sum), 1e-12));
  });
}

struct OwnProduct : torch::autograd::Function<OwnProduct> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& x,
                            const at::Tensor& weight) {
    context->save_for_backward({weight});
    return x.matmul(weight);
  }
  static std::vector<at::Tensor> backward(torch::autograd::AutogradContext* context,
                                          const std::vector<at::Tensor>& gradients) {
    return {gradients[0].matmul(context->get_saved_variables()[0].t()), {}};
  }
};

TEST_F(Lora, WhatItCannotAdaptIsNamed) {
  on_ranks(1, [](const World& world) {
    Net net;
    net.register_module("table", nn::Embedding(3, 4));
    net.register_parameter("tied", net.head->weight);
    for (const auto& [lora, message] : std::vector<std::pair<LoraOptions, std::string>>{
             {{0, {"first"}}, "rank of at least 1"},
             {{1 << 30, {"first"}}, "exceeds its shape"},
             {{1, {}}, "at least one linear layer"},
             {{1, {"first", "irst"}}, "'irst' among LoRA's targets names no submodule"},
             {{1, {"table"}}, "'table': it is no linear layer"},
             {{1, {"head"}}, "tied"},
             {LoraOptions(1, {"first"}).alpha(0), "positive alpha"}}) {
      EXPECT_THAT([&] { (void)fully_shard(net, world, ShardOptions().lora(lora)); },
                  throws(message));
    }
    EXPECT_THAT(
        [&] {
          (void)fully_shard(net, world,
                            ShardOptions().lora(LoraOptions(2, {"first"})).gather_budget_bytes(-1));
        },
        throws("negative"));
    EXPECT_TRUE(net.first->weight.requires_grad());
    EXPECT_EQ(net.first->parameters().size(), 2);

    const Tuned tuned(world);
    EXPECT_THAT(
        [&] {
          OwnProduct::apply(input_on(world).requires_grad_(), tuned.net->first->weight)
              .sum()
              .backward();
        },
        throws("'first.weight' in its backward"));
  });
}

}  // namespace
}  // namespace lockstep::testing
