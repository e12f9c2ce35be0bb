// Sharded models under the conventions of CUDA's threads and streams, and of cuDNN.
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/nn/modules/rnn.h>

#include <future>

#include "lockstep/lockstep.h"
#include "lockstep/tests/support/ranks.h"
#include "lockstep/tests/support/scenario.h"

namespace lockstep::testing {
namespace {

class Conventions : public ::testing::Test {
 protected:
  void SetUp() override {
    if (test_device_type() != c10::kCUDA) GTEST_SKIP() << "this run is on the CPU";
  }

  static void expect_no_warning(const RankBody& body) {
    const std::vector<Outcome> outcomes = launch_world({2}, body);
    expect_success(outcomes);
    for (const Outcome& outcome : outcomes) {
      EXPECT_THAT(outcome.output, ::testing::Not(::testing::HasSubstr("Warning")));
    }
  }
};

c10::Stream new_stream(const World& world) {
  return c10::impl::VirtualGuardImpl(c10::kCUDA).getStreamFromGlobalPool(world.device());
}

TEST_F(Conventions, ARecurrentLayerWarnsOfNothingAndFlatteningLeavesItSharded) {
  expect_no_warning([](const World& world) {
    torch::nn::LSTM lstm(3, 4);
    const ShardedModel sharded = fully_shard(*lstm, world);
    const at::Tensor input = at::ones({2, 1, 3}, at::device(world.device()));
    const at::Tensor before = std::get<0>(lstm(input)).detach();
    lstm->flatten_parameters();
    {
      const UnshardScope scope = sharded.unshard();
      lstm->flatten_parameters();
      const torch::NoGradGuard no_grad;
      at::_cudnn_rnn_flatten_weight(lstm->parameters(), 4, 3, /*mode=*/2, 4, 0, 1, false, false);
    }
    EXPECT_TRUE(is_close(std::get<0>(lstm(input)), before));
    AdamW optimizer(sharded, torch::optim::AdamWOptions(0.1));
    std::get<0>(lstm(input)).sum().backward();
    optimizer.step();
    EXPECT_LT(std::get<0>(lstm(input)).sum().item<float>(), before.sum().item<float>());
  });
}

TEST_F(Conventions, TrainingMayMoveToAnotherStream) {
  expect_no_warning([](const World& world) {
    const Twins twins = make_twins(world, [] { return make_mlp(); });
    twins.plain.loss({}).backward();
    const c10::impl::VirtualGuardImpl api(c10::kCUDA);
    api.synchronizeDevice(world.device().index());
    const c10::Stream side = new_stream(world);
    const c10::StreamGuard guard(side);
    const at::Tensor weight = twins.model.parameter("0.weight");
    weight.record_stream(side);
    weight.register_hook(
        [&](const at::Tensor& /*gradient*/) { EXPECT_EQ(api.getStream(world.device()), side); });
    twins.model.loss({}).backward();
    EXPECT_TRUE(is_close(twins.sharded.full_gradient(weight),
                         twins.plain.parameter("0.weight").grad(), 1e-12));
    api.synchronizeDevice(world.device().index());
  });
}

// The stand-in GPU reports a context on any GPU but the rank's own.
TEST_F(Conventions, ANewThreadStaysOffGpuZero) {
  on_ranks(2, [](const World& world) {
    at::Tensor pinned = pinned_empty({5}, at::kFloat);
    std::async(std::launch::async, [&] {
      pinned = pinned_empty({7}, at::kFloat);
      expect_parity(
          world, {.model = [] { return make_mlp(); },
                  .epochs = {make_epoch({2, 1})},
                  .configure = [](ShardOptions& options) { options.offload(CPUOffloadPolicy()); }});
    }).get();
    world.barrier();
  });
}

}  // namespace
}  // namespace lockstep::testing
