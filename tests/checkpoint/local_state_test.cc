// What differs between ranks, and must come out right in one file: buffers and the sampler.

#include <ATen/ops/ones.h>
#include <ATen/ops/zeros.h>
#include <torch/csrc/jit/api/module.h>
#include <torch/serialize.h>

#include <numeric>

#include "lockstep/tests/checkpoint/run.h"
#include "lockstep/tests/support/scratch.h"

namespace lockstep::testing {
namespace {

namespace fs = std::filesystem;
using LocalState = ScratchTest;

int batches_seen(const TestModel& model) { return model.buffers().back().item<int>(); }

TEST_F(LocalState, StatisticsComeFromARankThatTrained) {
  // Rank 0 has no data, and rank 1 stops early. Neither joins.
  once_on_ranks(3, [&](const World& world) {
    TrainingRun run(world, make_convolutional);
    for (int step = 0; step < 3; ++step) {
      if (step < 2 * world.rank()) run.twins.model.loss({}).backward();
      run.optimizer.step();
    }
    run.checkpointer.save(folder_ / "first");
    run.checkpointer.load(folder_ / "first");
    EXPECT_EQ(batches_seen(run.twins.model), std::min(2 * world.rank(), 3));
    run.checkpointer.save(folder_ / "again");
    save_archive(*run.twins.model.module, run.twins.sharded, folder_ / "model.pt");
    Join(world).finish();
    EXPECT_EQ(batches_seen(run.twins.model), 3);
  });
  once_on_ranks(1, [&](const World& world) {
    for (const char* name : {"first", "again", "model.pt"}) {
      TrainingRun run(world, make_convolutional);
      load_weights(run.twins.sharded, folder_ / name);
      EXPECT_EQ(batches_seen(run.twins.model), 3) << name;
    }
    TrainingRun run(world, make_convolutional);
    run.checkpointer.load(folder_ / "first");
    EXPECT_EQ(batches_seen(run.twins.model), 3);
  });
}

TEST_F(LocalState, ABufferThatTorchScriptRebindsIsFollowed) {
  once_on_ranks(2, [&](const World& world) {
    torch::jit::Module net("Net");
    net.register_parameter("weight", at::ones({4}).requires_grad_(), /*is_buffer=*/false);
    net.register_buffer("calls", at::zeros({}));
    net.define("def forward(self):\n  self.calls = self.calls + 1\n  return self.weight.sum()\n");
    const ShardedModel sharded = fully_shard(net, world);
    Checkpointer checkpointer(world);
    checkpointer.add("model", sharded);
    const auto calls = [&] { return net.attr("calls").toTensor().item<int>(); };
    Join join(world);
    for (int i = 0; i < 2 * world.rank(); ++i) net.forward({}).toTensor().backward();
    join.finish();
    EXPECT_EQ(calls(), 2);
    net.forward({});
    checkpointer.save(folder_ / "saved");
    net.forward({});
    checkpointer.load(folder_ / "saved");
    EXPECT_EQ(calls(), 3);
  });
}

// Loads the newest checkpoint, trains up to `steps` batches, and saves after each.
void sample_on(const World& world, const fs::path& folder, int steps) {
  DistributedSampler sampler(61, world);
  std::size_t batches = 0;
  Checkpointer checkpointer(world);
  checkpointer.add("data", sampler, [&] { return batches; });
  checkpointer.load_newest(folder);
  std::ofstream seen(folder / "seen", std::ios::app);
  Join join(world);
  for (; steps > 0; --steps) {
    const auto batch = sampler.next(1 + (4 * world.rank()));
    if (!batch) break;
    for (const std::size_t sample : *batch) seen << sample << '\n' << std::flush;
    ++batches;
    checkpointer.save(folder / "saved", SaveOptions().replace(true));
  }
  join.finish();
}

TEST_F(LocalState, RanksWithDifferentBatchSizesResumeEachSampleOnce) {
  // In the first life, the last rank runs out.
  for (const auto& [ranks, steps] : {std::pair(3, 4), {2, 1}, {3, 1}, {1, 99}}) {
    once_on_ranks(ranks, [&](const World& world) { sample_on(world, folder_, steps); });
  }
  std::ifstream file(folder_ / "seen");
  std::vector<int> all(61);
  std::iota(all.begin(), all.end(), 0);
  EXPECT_THAT(std::vector(std::istream_iterator<int>(file), {}),
              ::testing::UnorderedElementsAreArray(all));
}

TEST_F(LocalState, RanksInDifferentEpochsResumeEachSampleOnce) {
  for (const int ranks : {2, 1}) {
    once_on_ranks(ranks, [&](const World& world) {
      DistributedSampler sampler(10, world, SamplerOptions().shuffle(false));
      Checkpointer checkpointer(world);
      checkpointer.add("data", sampler, [] { return 1; });
      if (ranks == 2) {
        for (int pass = 0; pass < 1 + (2 * world.rank()); ++pass) sampler.reset();
        sampler.next(2 + world.rank());
        checkpointer.save(folder_ / "saved");
        return;
      }
      checkpointer.load(folder_ / "saved");
      using Samples = std::vector<std::size_t>;
      for (const Samples& left : {Samples{4, 6, 8}, {0, 2, 4, 6, 8}, {0, 2, 4, 6, 7, 8, 9}}) {
        sampler.reset();
        EXPECT_EQ(sampler.next(10), left);
      }
      sampler.reset();
      EXPECT_EQ(sampler.next(10)->size(), 10);
    });
  }
}

}  // namespace
}  // namespace lockstep::testing
