// What only a GPU can show. The harness skips these tests where there is none.
#include <ATen/ops/ones.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAGuard.h>
#include <unistd.h>

#include <chrono>

#include "lockstep/collectives/world_access.h"
#include "lockstep/tests/support/ranks.h"
#include "lockstep/tests/support/scenario.h"

namespace lockstep::testing {
namespace {

using std::chrono::seconds;

class Gpu : public ::testing::Test {
 protected:
  void SetUp() override {
    if (test_options().device_type() != c10::kCUDA) GTEST_SKIP() << "this run is on the CPU";
  }
};

class Nccl : public Gpu {
 protected:
  void SetUp() override {
    if (test_options().transport() != TransportKind::kNccl) GTEST_SKIP() << "this run has no NCCL";
  }

  // Goes past the sequencer, which would notice the missing rank before NCCL does.
  static void reduce_and_read(const World& world) {
    internal::Runtime& runtime = internal::WorldAccess::runtime(world);
    const at::Tensor value = at::ones({1}, at::TensorOptions(world.device()));
    runtime.transport().all_reduce(internal::Stream::kCompute, value, ReduceOp::kSum);
    value.item();
    runtime.monitor().check();
  }

  // Rank 1 takes part in one collective, does `leave`, and so misses the next.
  static Outcome abandon_rank_zero(void (*leave)(), seconds timeout) {
    const auto body = [&](const World& world) {
      reduce_and_read(world);
      world.barrier();
      if (world.rank() == 1) leave();
      reduce_and_read(world);
    };
    return launch_world(
        {.ranks = 2, .deadline = seconds(70), .stuck_rank = 1}, body,
        {.options = test_options().timeout(timeout), .mode = StreamMode::kPlain})[0];
  }
};

Twins make_layers(const World& world) {
  return make_twins(world, [] { return make_mlp(); });
}

TEST_F(Gpu, CapturingAShardedModelInAGraphIsRefused) {
  const auto body = [](const World& world) {
    const Twins twins = make_layers(world);
    const at::Tensor weight = twins.model.parameter("0.weight");
    const c10::cuda::CUDAStream stream = c10::cuda::getStreamFromPool();
    const c10::cuda::CUDAStreamGuard guard(stream);
    ASSERT_EQ(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal), cudaSuccess);
    EXPECT_THAT([&] { weight.sum(); }, throws("CUDA graph"));
    cudaGraph_t graph = nullptr;
    EXPECT_EQ(cudaStreamEndCapture(stream, &graph), cudaSuccess);
  };
  expect_success(launch_world({.ranks = 1}, body, {.mode = StreamMode::kPlain}));
}

TEST_F(Nccl, AStepNeverMakesTheHostWaitForTheGpu) {
  const auto body = [](const World& world) {
    const Twins twins = make_layers(world);
    Optimizer optimizer = make_optimizer(OptimizerKind::kAdamW, twins.sharded);
    for (int step = 0; step < 3; ++step) {
      // From the second step on, libtorch throws at any copy or read that synchronises.
      if (step == 1) {
        c10::cuda::warning_state().set_sync_debug_mode(c10::cuda::SyncDebugMode::L_ERROR);
      }
      at::Tensor loss = at::ones({}, at::TensorOptions(world.device()).dtype(at::kDouble));
      for (const at::Tensor& parameter : twins.model.parameters()) {
        loss = loss + parameter.square().sum();
      }
      twins.sharded.backward(loss, 1);
      EXPECT_TRUE(twins.sharded.clip_grad_norm_(1).is_cuda());
      optimizer.step();
    }
    c10::cuda::warning_state().set_sync_debug_mode(c10::cuda::SyncDebugMode::L_DISABLED);
  };
  expect_success(launch_world({.ranks = 2}, body, {.mode = StreamMode::kPlain}));
}

TEST_F(Nccl, TheDeathOfAPeerFreesARankThatWaitsForTheGpu) {
  const auto die_soon = [] {
    sleep(1);
    _exit(0);
  };
  expect_failure(abandon_rank_zero(die_soon, seconds(60)), {"rank 1 is gone"});
}

TEST_F(Nccl, ACollectiveThatAPeerNeverEntersTimesOut) {
  expect_failure(abandon_rank_zero([] { sleep(600); }, seconds(10)),
                 {"NCCL's all-reduce of 4 bytes timed out on rank 0"});
}

}  // namespace
}  // namespace lockstep::testing
