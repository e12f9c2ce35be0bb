#include <ATen/ops/rand.h>
#include <torch/optim/sgd.h>

#include <atomic>
#include <thread>

#include "lockstep/offload/io/file.h"
#include "lockstep/tests/checkpoint/run.h"
#include "lockstep/tests/support/scratch.h"

namespace lockstep::testing {
namespace {

namespace fs = std::filesystem;
using ::testing::ElementsAre;
using Resume = ScratchTest;

TEST_F(Resume, OnOtherNumbersOfRanksWithTheSameBits) {
  once_on_ranks(4, [&](const World& world) {
    TrainingRun run(world);
    run.train_to(2);
    run.checkpointer.save(folder_ / "saved");
  });
  for (const int ranks : {1, 3, 6}) {
    const fs::path again = folder_ / std::to_string(ranks);
    once_on_ranks(ranks, [&](const World& world) {
      TrainingRun run(world);
      run.checkpointer.load(folder_ / "saved");
      run.checkpointer.save(again);
      EXPECT_EQ(run.optimizer.step_count(), 2);
      run.train_to(5);
      run.expect_reference();
    });
    EXPECT_TRUE(stored_tensors(again) == stored_tensors(folder_ / "saved")) << ranks;
  }
}

TEST_F(Resume, UnderEveryOtherStrategy) {
  on_ranks(4, [&](const World& world) {
    const std::vector<std::function<void(ShardOptions&)>> settings = {
        [](ShardOptions& options) { options.strategy(Strategy::kDdp); },
        [&](ShardOptions& options) { options.mesh(Mesh(world, {{"replicate", 2}, {"shard"}})); },
        [](ShardOptions& options) { options.strategy(Strategy::kZero1); },
        [&](ShardOptions& options) { options.mesh(Mesh(world, {{"shard", 2}, {"replicate"}})); },
        [](ShardOptions& options) { options.strategy(Strategy::kZero2); },
        [](ShardOptions& options) { options.min_unit_elements(1); }};
    for (int i = 0; i < std::ssize(settings); ++i) {
      TrainingRun run(world, make_tied, OptimizerKind::kAdamW, settings[i]);
      run.twins.model.loss({});  // What this gathers must not outlive the load.
      if (i > 0) run.checkpointer.load(folder_ / "last");
      run.train_to(i + 1);
      run.expect_reference();
      run.checkpointer.save(folder_ / "last", SaveOptions().replace(true));
    }
  });
}

TEST_F(Resume, EveryStockOptimizerAndOddShapes) {
  for (const int ranks : {3, 2}) {
    once_on_ranks(ranks, [&](const World& world) {
      for (const auto kind :
           {OptimizerKind::kSgd, OptimizerKind::kAdamW, OptimizerKind::kMomentum,
            OptimizerKind::kAdam, OptimizerKind::kRmsprop, OptimizerKind::kAdagrad}) {
        const fs::path path = folder_ / std::to_string(static_cast<int>(kind));
        TrainingRun run(world, make_odd_shapes, kind);
        if (ranks == 2) run.checkpointer.load(path);
        run.train_to(ranks == 2 ? 4 : 2);
        run.expect_reference();
        if (ranks == 3) run.checkpointer.save(path);
      }
    });
  }
  // No padding reaches a file.
  std::size_t bytes = 0;
  for (const auto& [name, values] : stored_tensors(folder_ / "0")) {
    if (name.find('/') == std::string::npos) bytes += values.size();
  }
  EXPECT_EQ(bytes, (1 + 1 + 3 + 35) * sizeof(double));
}

// BatchNorm's statistics and the random numbers differ by rank, and one weight is channels-last.
TEST_F(Resume, GivesEachRankWhatItHad) {
  on_ranks(3, [&](const World& world) {
    const auto go_on = [&](TrainingRun& run) {
      run.train_to(4);
      std::vector<at::Tensor> all = run.twins.model.buffers();
      for (const at::Tensor& each : run.twins.sharded.parameters()) {
        all.push_back(run.twins.sharded.full_parameter(each));
      }
      all.push_back(at::rand({4}, world.device()));
      return all;
    };
    TrainingRun first(world, make_convolutional);
    first.train_to(2);
    at::rand({world.rank() + 1}, world.device());
    first.checkpointer.save(folder_ / "saved", SaveOptions().replace(true));
    const std::vector<at::Tensor> expected = go_on(first);

    TrainingRun second(world, make_convolutional);
    second.train_to(3);
    second.checkpointer.load(folder_ / "saved");
    const std::vector<at::Tensor> actual = go_on(second);
    for (std::size_t i = 0; i < actual.size(); ++i)
      EXPECT_TRUE(is_close(actual[i], expected[i])) << i;
  });
}

TEST_F(Resume, SeveralModelsAScalerASamplerAndTheUsersState) {
  for (const int ranks : {3, 2}) {
    once_on_ranks(ranks, [&](const World& world) {
      TrainingRun run(world);
      TrainingRun other(world, make_lstm, OptimizerKind::kMomentum);
      GradScaler scaler(world, GradScalerOptions().init_scale(8).growth_interval(2));
      DistributedSampler sampler(20, world, SamplerOptions().shuffle(false));
      std::string shared;
      std::vector<std::string> by_rank;
      Checkpointer& checkpointer = run.checkpointer;
      checkpointer.add("critic", other.twins.sharded);
      checkpointer.add("critic-sgd", other.optimizer);
      checkpointer.add("scaler", scaler);
      checkpointer.add("data", sampler, [] { return 2; });
      checkpointer.add_shared(
          "best", [] { return std::string("0\0.5", 4); },
          [&](const std::string& bytes) { shared = bytes; });
      checkpointer.add_per_rank(
          "env", [&] { return std::string(world.rank(), 'x'); },
          [&](const std::vector<std::string>& all) { by_rank = all; });
      checkpointer.add_file("notes/é.txt", "text");
      const auto scaled_step = [&] {
        scaler.scale(run.twins.model.loss({})).backward();
        scaler.step(run.optimizer);
        scaler.update();
      };
      if (ranks == 3) {
        other.train_to(2);
        for (int i = 0; i < 3; ++i) scaled_step();
        run.optimizer.param_groups()[1].options().set_lr(0.125);
        sampler.next(2);
        checkpointer.save(folder_ / "saved/");
        return;
      }
      checkpointer.load(folder_ / "saved");
      other.train_to(4);
      other.expect_reference();
      EXPECT_EQ(run.optimizer.param_groups()[1].options().get_lr(), 0.125);
      EXPECT_EQ(scaler.get_scale().item<double>(), 16);
      scaled_step();
      EXPECT_EQ(scaler.get_scale().item<double>(), 32);
      EXPECT_THAT(*sampler.next(1), ElementsAre(12 + world.rank()));
      EXPECT_EQ(shared, std::string("0\0.5", 4));
      EXPECT_THAT(by_rank, ElementsAre("", "x", "xx"));
      EXPECT_EQ(read_bytes(folder_ / "saved/notes/é.txt"), "text");

      Checkpointer part(world);
      part.add("critic", other.twins.sharded);
      part.load(folder_ / "saved");
      part.add("data", DistributedSampler(20, world), [] { return 0; });
      EXPECT_THAT([&] { part.load(folder_ / "saved"); }, throws("now has 20 samples with seed 0"));
    });
  }
}

TEST_F(Resume, WhatWasSavedAfterRankZeroHadJoined) {
  on_ranks(3, [&](const World& world) {
    for (const bool background : {false, true}) {
      TrainingRun run(world);
      std::vector<std::string> by_rank;
      run.checkpointer.add_per_rank(
          "rank", [&] { return std::to_string(world.rank()); },
          [&](const std::vector<std::string>& all) { by_rank = all; });
      const auto step = [&] {
        run.twins.model.loss({}).backward();
        run.optimizer.step();
      };
      Join join(world);
      if (world.rank() > 0) {
        step();
        EXPECT_EQ(world.all_gather(at::rand({1}))[0].numel(), 0);
        world.broadcast(at::rand({1}), kFirstActiveRank);
        run.checkpointer.save(folder_ / "saved",
                              SaveOptions().background(background).replace(true));
        step();
        run.checkpointer.wait();
      }
      join.finish();
      run.checkpointer.load(folder_ / "saved");
      run.twins.plain.loss({}).backward();
      run.reference->step();
      expect_same_weights(run.twins.model, run.twins.plain);
      EXPECT_THAT(by_rank, ElementsAre("0", "1", "2"));
    }
  });
}

TEST_F(Resume, ABackgroundSaveHoldsItsOwnStepAndAppearsByItself) {
  once_on_ranks(2, [&](const World& world) {
    std::atomic<bool> may_write = false;
    internal::set_io_fault([&](internal::IoCall call, const fs::path&, std::size_t&) {
      if (call == internal::IoCall::kWrite) may_write.wait(false);
      return 0;
    });
    TrainingRun run(world);
    run.train_to(1);
    run.checkpointer.save(folder_ / "saved", SaveOptions().background(true));
    run.train_to(3);
    EXPECT_FALSE(fs::exists(folder_ / "saved"));
    world.barrier();
    may_write = true;
    may_write.notify_all();
    while (!fs::exists(folder_ / "saved"))
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
    run.checkpointer.load(folder_ / "saved");
    EXPECT_EQ(run.optimizer.step_count(), 1);
    run.expect_reference();
    run.checkpointer.save(folder_ / "never awaited", SaveOptions().background(true));
    run.checkpointer = Checkpointer(world);
  });
  EXPECT_THAT(names_in(folder_), ElementsAre("never awaited", "saved"));
}

TEST_F(Resume, KeepsTheLastOfItsOwnSeriesAndFindsTheNewest) {
  once_on_ranks(2, [&](const World& world) {
    TrainingRun run(world, make_odd_shapes);
    EXPECT_EQ(run.checkpointer.load_newest(folder_ / "nothing"), std::nullopt);
    if (world.rank() == 0) write_bytes(folder_ / "step-1/notes", "no checkpoint");
    run.checkpointer.save(folder_ / "best");
    for (const char* name : {"step-8", "step-9", "step-10", "step-3"}) {
      run.checkpointer.save(folder_ / name, SaveOptions().keep_last(2));
    }
    EXPECT_THAT(names_in(folder_), ElementsAre("best", "step-1", "step-10", "step-3"));
    EXPECT_EQ(run.checkpointer.load_newest(folder_), folder_ / "step-3");
    if (world.rank() == 0) fs::remove(folder_ / "step-3/training/rank-1.safetensors");
    run.checkpointer.save(folder_ / "step-4", SaveOptions().keep_last(2));
    EXPECT_TRUE(fs::exists(folder_ / "step-10")) << "a damaged one does not count";
  });
}

// The larger weight takes several pieces and several checksums.
TEST_F(Resume, ALargeModelWhoseWeightsNoRankWritesAlone) {
  once_on_ranks(2, [&](const World& world) {
    TrainingRun run(world, [] { return make_mlp(2, 1500); }, OptimizerKind::kSgd);
    run.checkpointer.save(folder_ / "saved");
    run.train_to(1);
    run.checkpointer.load(folder_ / "saved");
    run.expect_reference();
    for (const char* name :
         {"model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"}) {
      EXPECT_NEAR(fs::file_size(folder_ / "saved" / name), 1500 * 1501 * sizeof(double), 1000);
    }
  });
}

}  // namespace
}  // namespace lockstep::testing
