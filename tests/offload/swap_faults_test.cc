#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <csignal>

#include "lockstep/offload/io/file.h"
#include "lockstep/tests/checkpoint/run.h"
#include "lockstep/tests/support/scratch.h"

namespace lockstep::testing {
namespace {

namespace fs = std::filesystem;
using internal::IoCall;

TestModel wide() { return make_mlp(2, 301); }

class Swap : public ScratchTest {
 protected:
  std::function<void(ShardOptions&)> nvme() const {
    return [this](ShardOptions& options) {
      options.offload(NVMeOffloadPolicy(swap_).host_budget_bytes(1 << 20));
    };
  }

  // The only way to reach it.
  fs::path own_swap_file() const {
    for (const auto& entry : fs::directory_iterator("/proc/self/fd")) {
      std::error_code error;
      if (fs::read_symlink(entry, error).parent_path() == fs::canonical(swap_)) return entry;
    }
    throw std::runtime_error("there is no swap file");
  }

  // The fault strikes rank 1 after a checkpoint, which must then still load.
  void expect_survives(const std::string& message, const std::function<void(TrainingRun&)>& fault) {
    const auto outcomes = launch_world({.ranks = 2}, [&](const World& world) {
      TrainingRun run(world, wide, OptimizerKind::kAdamW, nvme());
      run.train_to(1);
      run.checkpointer.save(folder_ / "saved", SaveOptions().replace(true));
      EXPECT_THAT(
          [&] {
            fault(run);
            run.train_to(4);
            world.barrier();
          },
          throws((swap_ / "lockstep-swap-").string()));
      EXPECT_THAT([&] { world.barrier(); }, throws(message));
    });
    expect_success(outcomes);
    once_on_ranks(2, [&](const World& world) {
      TrainingRun run(world, wide, OptimizerKind::kAdamW, nvme());
      run.checkpointer.load(folder_ / "saved");
      run.train_to(2);
      run.expect_reference();
    });
  }

  const fs::path swap_ = folder_ / "swap";
};

TEST_F(Swap, ATruncatedFileIsNamedOnEveryRank) {
  expect_survives("truncated", [&](TrainingRun& run) {
    if (run.world.rank() == 1) fs::resize_file(own_swap_file(), 4096);
  });
}

// Writing the gradients would make the file long again, with zeros for weights.
TEST_F(Swap, EvenIfAWriteComesFirst) {
  expect_survives("truncated", [&](TrainingRun& run) {
    const KeepGatheredScope scope = run.twins.sharded.keep_gathered();
    const at::Tensor loss = run.twins.model.loss({});
    if (run.world.rank() == 1) fs::resize_file(own_swap_file(), 0);
    loss.backward();
    run.twins.sharded.sync_gradients();
  });
}

TEST_F(Swap, AnErrorAtAnyStageOfAStepIsNamedOnEveryRank) {
  for (const auto& [failing, after] : {std::pair(IoCall::kRead, 0),
                                       {IoCall::kRead, 20},
                                       {IoCall::kWrite, 0},
                                       {IoCall::kWrite, 10}}) {
    const int error = failing == IoCall::kRead ? EIO : ENOSPC;
    expect_survives(std::generic_category().message(error), [&](TrainingRun& run) {
      static std::atomic<int> calls = 0;
      if (run.world.rank() == 0) return;
      internal::set_io_fault([=](IoCall call, const fs::path&, std::size_t&) {
        return call == failing && calls++ >= after ? error : 0;
      });
    });
  }
}

TEST_F(Swap, TooLittleDiskIsRefusedBeforeTrainingWithTheBytesNeeded) {
  // A rank has 356 KiB of each of two units, for its shards and again for their gradients.
  for (const auto& [granted, need] :
       {std::pair(0, "needs 1458176 bytes (0.0 GiB) for its shards and gradients"),
        {1, "for the optimizer's state"}}) {
    expect_all_fail(2, {swap_.string(), "No space left", need}, [&](const World& world) {
      internal::set_io_fault(
          [&world, left = granted](IoCall call, const fs::path&, std::size_t&) mutable {
            return call == IoCall::kReserve && world.rank() == 1 && left-- == 0 ? ENOSPC : 0;
          });
      const TrainingRun run(world, wide, OptimizerKind::kAdamW, nvme());
      world.barrier();
    });
  }
}

TEST_F(Swap, NoMoreDiskIsTakenOnceTrainingHasStarted) {
  once_on_ranks(2, [&](const World& world) {
    for (const auto kind : {OptimizerKind::kAdamW, OptimizerKind::kMomentum}) {
      internal::set_io_fault({});
      TrainingRun run(world, wide, kind, nvme());
      internal::set_io_fault([](IoCall call, const fs::path&, std::size_t&) {
        return call == IoCall::kReserve ? ENOSPC : 0;
      });
      run.train_to(2);
      EXPECT_NEAR(run.twins.sharded.stats().swap_bytes,
                  (kind == OptimizerKind::kAdamW ? 4 : 3) * 301 * 302 * 8, 80'000);
    }
  });
}

TEST_F(Swap, AFolderThatCannotBeWrittenIsNamedOnEveryRank) {
  expect_all_fail(2, {swap_.string(), "Read-only file system"}, [&](const World& world) {
    internal::set_io_fault([&](IoCall call, const fs::path&, std::size_t&) {
      return call == IoCall::kOpen && world.rank() == 1 ? EROFS : 0;
    });
    make_twins(world, wide, nvme());
    world.barrier();
  });
}

TEST_F(Swap, IsPrivateAndGoneAfterAKill) {
  const auto outcomes = launch_world({.ranks = 1}, [&](const World& world) {
    TrainingRun run(world, wide, OptimizerKind::kAdamW, nvme());
    run.train_to(1);
    struct stat status{};
    if (stat(own_swap_file().c_str(), &status) == 0 && (status.st_mode & 077) == 0 &&
        status.st_nlink == 0) {
      raise(SIGKILL);
    }
  });
  EXPECT_EQ(outcomes[0].signal, SIGKILL);
  EXPECT_TRUE(fs::is_empty(swap_));
}

TEST_F(Swap, InRamGetsAWarningAndBadOptionsAnError) {
  const auto outcomes = launch_world({.ranks = 1}, [&](const World& world) {
    const auto shard = [&](const NVMeOffloadPolicy& policy) {
      make_twins(world, wide, [&](ShardOptions& options) { options.offload(policy); });
    };
    EXPECT_THAT([&] { shard(NVMeOffloadPolicy("")); }, throws("needs a folder"));
    EXPECT_THAT([&] { shard(NVMeOffloadPolicy(swap_).host_budget_bytes(9)); },
                throws("host_budget_bytes"));
    shard(NVMeOffloadPolicy("/dev/shm"));
  });
  EXPECT_EQ(outcomes[0].exit_code, 0) << outcomes[0].output;
  EXPECT_THAT(outcomes[0].output, ::testing::HasSubstr("'/dev/shm' is in RAM"));
}

TEST_F(Swap, AStalledDiskIsNamedAndHoldsNobodyUp) {
  for (const int ranks : {1, 2}) {
    const auto outcomes =
        launch_world({ranks, std::chrono::seconds(40)},
                     [&](const World& world) {
                       TrainingRun run(world, wide, OptimizerKind::kAdamW, nvme());
                       if (world.rank() == ranks - 1) {
                         internal::set_io_fault(
                             [](IoCall call, const fs::path& /*path*/, std::size_t& /*bytes*/) {
                               return call == IoCall::kRead ? pause() : 0;
                             });
                       }
                       run.train_to(1);
                       world.barrier();
                     },
                     {.options = test_options().timeout(std::chrono::seconds(4))});
    for (const Outcome& outcome : outcomes)
      expect_failure(outcome, {"lockstep-swap-", "has stalled"});
  }
}

}  // namespace
}  // namespace lockstep::testing
