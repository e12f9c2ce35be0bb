// Changing a module after it has been sharded.

#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/sgd.h>
#include <torch/script.h>
#include <torch/utils.h>

#include "lockstep/lockstep.h"
#include "lockstep/tests/support/ranks.h"
#include "lockstep/tests/support/scenario.h"
#include "lockstep/tests/support/scratch.h"

namespace lockstep::testing {
namespace {

namespace nn = torch::nn;

struct Net : nn::Module {
  Net() { to(at::kDouble); }

  // As EEGNet does, to keep the rows' norms in bounds.
  at::Tensor forward(const at::Tensor& x) {
    const at::Tensor hidden = body(x).tanh();
    head->weight.set_data(head->weight.renorm(2, 0, 0.3));
    return head(hidden);
  }

  nn::Linear body = register_module("body", nn::Linear(4, 6));
  nn::Linear head = register_module("head", nn::Linear(6, 3));
  nn::BatchNorm1d norm =
      register_module("norm", nn::BatchNorm1d(nn::BatchNormOptions(3).affine(false)));
  nn::ReLU act = register_module("act", nn::ReLU());
};

using Surgery = ScratchTest;

TEST_F(Surgery, IsRefusedWhereverTheShardsWouldStandForTheModule) {
  const std::vector<std::pair<std::string, std::function<void(Net&)>>> cases{
      {"parameter 'head.weight' was replaced",
       [](Net& net) { net.replace_module("head", nn::Linear(6, 3)); }},
      {"parameter 'extra.weight' was added",
       [](Net& net) { net.register_module("extra", nn::Linear(1, 1)); }},
      {"parameter 'body.scale' was added",
       [](Net& net) { net.body->register_parameter("scale", at::ones({1})); }},
      {"parameter 'head.bias' was removed", [](Net& net) { net.unregister_module("head"); }}};
  on_ranks(2, [&](const World& world) {
    for (const auto& each : cases) {
      Net net;
      const ShardedModel sharded = fully_shard(net, world);
      AdamW optimizer(sharded);
      Checkpointer checkpointer(world);
      checkpointer.add("model", sharded);
      net.replace_module("act", nn::Tanh());
      optimizer.step();
      checkpointer.save(folder_ / "before", SaveOptions().replace(true));
      each.second(net);
      Net plain;
      const auto refused = throws(each.first + " after fully_shard");
      EXPECT_THAT([&] { optimizer.step(); }, refused);
      EXPECT_THAT([&] { const AdamW second(sharded); }, refused);
      EXPECT_THAT([&] { checkpointer.save(folder_ / "after"); }, refused);
      EXPECT_THAT([&] { checkpointer.load(folder_ / "before"); }, refused);
      EXPECT_THAT([&] { load_weights(sharded, folder_ / "before"); }, refused);
      EXPECT_THAT([&] { save_archive(net, sharded, folder_ / "after.pt"); }, refused);
      EXPECT_THAT([&] { sharded.snapshot_into(plain); }, refused);
    }
  });
}

TEST_F(Surgery, NewBuffersMayTrainButAreNotSavedAsTheOld) {
  on_ranks(2, [&](const World& world) {
    const auto net = std::make_shared<Net>();
    const ShardedModel sharded = fully_shard(*net, world);
    net->replace_module("norm", nn::BatchNorm1d(net->norm->options));
    AdamW(sharded).step();
    Checkpointer checkpointer(world);
    checkpointer.add("model", sharded);
    EXPECT_THAT([&] { checkpointer.save(folder_ / "saved"); },
                throws("buffer 'norm.running_mean' was replaced"));
  });
}

TEST_F(Surgery, TorchScriptIsWatchedToo) {
  on_ranks(1, [](const World& world) {
    torch::jit::Module module("m");
    module.register_parameter("w", at::ones({2}).requires_grad_(), /*is_buffer=*/false);
    AdamW optimizer(fully_shard(module, world));
    module.setattr("w", at::ones({2}));
    EXPECT_THAT([&] { optimizer.step(); }, throws("'w' was replaced"));
  });
}

TEST_F(Surgery, AModuleThatHasGoneOrMovedIsNoChange) {
  on_ranks(1, [](const World& world) {
    auto net = std::make_unique<Net>();
    AdamW optimizer(fully_shard(*net, world));
    const Net moved(std::move(*net));
    EXPECT_NO_THROW(optimizer.step());
    net = std::make_unique<Net>();
    net = std::make_unique<Net>();  // It may well lie where the first one did.
    EXPECT_NO_THROW(optimizer.step());
  });
}

TEST(SetData, InsideForwardActsAsAWrite) {
  on_ranks(3, [](const World& world) {
    for (const bool recomputes : {false, true}) {
      torch::manual_seed(1);
      Net plain;
      plain.to(world.device());
      torch::manual_seed(1);
      Net net;
      const ShardedModel sharded = fully_shard(net, world);
      auto optimizer = Optimizer::wrap<torch::optim::SGD>(sharded, torch::optim::SGDOptions(0.5));
      torch::optim::SGD reference(plain.parameters(), 0.5);
      Join join(world);
      for (int step = 0; step < 3; ++step) {
        const at::Tensor x = random_values({5, 4}, step).to(world.device());
        reference.zero_grad();
        plain.forward(x).sin().sum().backward();
        reference.step();
        if (step > world.rank()) continue;
        const auto forward = [&](const at::Tensor& input) { return net.forward(input); };
        (recomputes ? recompute(forward, x) : forward(x)).sin().sum().backward();
        optimizer.step();
      }
      join.finish();
      for (const auto& each : plain.named_parameters())
        EXPECT_TRUE(is_close(net.named_parameters()[each.key()], each.value(), 1e-12));
    }
  });
}

TEST(SetData, SwapsValuesInAndOutAndNamesAnAliasThatCannotKeepThem) {
  on_ranks(2, [](const World& world) {
    Net net;
    const ShardedModel sharded = fully_shard(net, world);
    const at::Tensor& weight = net.head->weight;
    const at::Tensor before = sharded.full_parameter(weight);
    const at::Tensor other_parameter = net.body->weight.data();
    const at::Tensor alias = weight.data();
    const at::Tensor average = at::ones_like(before);
    const at::Tensor backup = before.clone();
    for (int round = 0; round < 2; ++round) {
      weight.set_data(average);
      EXPECT_TRUE(is_close(weight, at::ones_like(before)));
      weight.set_data(backup);
      EXPECT_TRUE(is_close(weight, before));
      EXPECT_TRUE(is_close(average, at::ones_like(before)));
    }
    EXPECT_TRUE(is_close(other_parameter, sharded.full_parameter(net.body->weight)));
    EXPECT_THAT([&] { weight.set_data(alias); }, throws("before set_data"));
    EXPECT_THAT([&] { weight.set_data(before.t()); }, throws("another shape"));
    EXPECT_THAT([&] { net.head->bias.set_data(net.body->bias.narrow(0, 0, 3)); },
                throws("cannot tie"));
    const UnshardScope scope = sharded.unshard();
    weight.set_data(at::zeros_like(before));
    EXPECT_NE(weight.data_ptr(), nullptr);
    EXPECT_TRUE(is_close(weight, at::zeros_like(before)));
  });
}

TEST(SetData, KeepsTheMastersOfWhatItLeavesAlone) {
  on_ranks(2, [](const World& world) {
    Net net;
    const ShardedModel sharded = fully_shard(
        net, world,
        ShardOptions().mixed_precision(MixedPrecisionPolicy().param_dtype(at::kBFloat16)));
    const at::Tensor& weight = net.body->weight;
    const at::Tensor before = sharded.full_parameter(weight);
    weight.set_data(weight.clamp_min(0));
    EXPECT_TRUE(is_close(sharded.full_parameter(weight), before.clamp_min(0)));
  });
}

}  // namespace
}  // namespace lockstep::testing
