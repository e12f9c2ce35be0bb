// What the engine asks of a GPU, by the stand-in's counts. tests/trainer/stand_in_test.py has the
// trainer's.
#include <ATen/DeviceAccelerator.h>

#include "lockstep/lockstep.h"
#include "lockstep/tests/stand_in/stand_in.h"
#include "lockstep/tests/support/ranks.h"
#include "lockstep/tests/support/scenario.h"
#include "lockstep/tests/support/scratch.h"

namespace lockstep::testing {
namespace {

using stand_in::counts;
using Costs = ScratchTest;

// It uses every parameter, and copies nothing from the host.
at::Tensor loss_of(const TestModel& model) {
  at::Tensor loss;
  for (const at::Tensor& parameter : model.parameters()) {
    const at::Tensor term = parameter.square().sum();
    loss = loss.defined() ? loss + term : term;
  }
  return loss;
}

Twins make_layers(const World& world, const OffloadPolicy& offload = {}) {
  return make_twins(
      world, [] { return make_mlp(4, 50); },
      [&](ShardOptions& options) {
        options.offload(offload).mixed_precision(
            MixedPrecisionPolicy().param_dtype(at::kBFloat16).reduce_dtype(at::kFloat));
      });
}

TEST_F(Costs, AStepNeverMakesTheHostWait) {
  on_ranks(2, [](const World& world) {
    for (const OffloadPolicy& offload :
         {OffloadPolicy(), OffloadPolicy(CPUOffloadPolicy().optimizer_only(true))}) {
      const Twins twins = make_layers(world, offload);
      Optimizer optimizer = make_optimizer(OptimizerKind::kAdamW, twins.sharded);
      GradScaler scaler(world);
      for (int step = 0; step < 3; ++step) {
        const std::int64_t before = counts().host_waits;
        twins.sharded.backward(scaler.scale(loss_of(twins.model)), 1);
        scaler.unscale_(optimizer);
        twins.sharded.clip_grad_norm_(1);
        scaler.step(optimizer);
        scaler.update();
        if (step > 0) EXPECT_EQ(counts().host_waits, before);
      }
    }
  });
}

TEST_F(Costs, OffloadedMicroBatchesWaitForNeitherTheGpuNorTheDisk) {
  on_ranks(2, [&](const World& world) {
    for (const OffloadPolicy& offload :
         {OffloadPolicy(CPUOffloadPolicy()), OffloadPolicy(NVMeOffloadPolicy(folder_ / "swap"))}) {
      const Twins twins = make_layers(world, offload);
      const std::int64_t before = counts().host_waits;
      for (int batch = 0; batch < 3; ++batch) twins.sharded.backward(loss_of(twins.model), 1);
      EXPECT_EQ(counts().host_waits, before);
    }
  });
}

TEST_F(Costs, AFlatsGradientsAreStagedInOneLaunch) {
  on_ranks(2, [](const World& world) {
    const auto launches_of_backward = [&](const TestModel& model) {
      const at::Tensor loss = loss_of(model);
      const std::int64_t before = counts().launches;
      loss.backward();
      return counts().launches - before;
    };
    const Twins twins = make_twins(
        world, [] { return make_mlp(12, 5); },
        [](ShardOptions& options) { options = ShardOptions().strategy(Strategy::kZero2); });
    // Besides staging, the reduce and its sum.
    EXPECT_LE(launches_of_backward(twins.model), launches_of_backward(twins.plain) + 3);
  });
}

TEST_F(Costs, ASaveConnectsNoPairsAndHoldsLittleOnTheDevice) {
  on_ranks(4, [&](const World& world) {
    const Twins twins = make_layers(world);
    Optimizer optimizer = make_optimizer(OptimizerKind::kAdamW, twins.sharded);
    twins.sharded.backward(loss_of(twins.model), 1);
    optimizer.step();
    Checkpointer checkpointer(world);
    checkpointer.add("model", twins.sharded);
    checkpointer.add("optimizer", optimizer);
    at::accelerator::resetPeakStats(world.device().index());
    const std::int64_t before = counts().peak_bytes;
    checkpointer.save(folder_ / "saved");
    EXPECT_EQ(counts().pairs_connected, 0);
    // Its own piece, and one for another writer.
    EXPECT_LE(counts().peak_bytes - before, 2 * 50 * 50 * std::int64_t{sizeof(double)});
  });
}

}  // namespace
}  // namespace lockstep::testing
