#include <sys/resource.h>

#include <atomic>
#include <csignal>
#include <cstdlib>
#include <random>

#include "lockstep/offload/io/file.h"
#include "lockstep/tests/checkpoint/run.h"
#include "lockstep/tests/support/scratch.h"

namespace lockstep::testing {
namespace {

namespace fs = std::filesystem;
using internal::IoCall;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;
using Faults = ScratchTest;

TestModel small() { return make_mlp(3, 8); }

void on_rank_zero(const World& world, const std::function<void()>& action) {
  world.barrier();
  if (world.rank() == 0) action();
  world.barrier();
}

TEST_F(Faults, RanksThatWouldLoadDifferentThingsFail) {
  expect_all_fail(2, {"different", "of model optimizer", "of optimizer"}, [&](const World& world) {
    TrainingRun run(world, small);
    run.checkpointer.save(folder_ / "saved");
    LoadOptions options;
    if (world.rank() == 1) options.skip({"model"});
    run.checkpointer.load(folder_ / "saved", options);
  });
}

TEST_F(Faults, ANameThatWouldNotLoadIsRefusedAtOnce) {
  once_on_ranks(2, [&](const World& world) {
    torch::nn::Module module;
    module.register_parameter("model/wte", at::ones({3}));
    Checkpointer checkpointer(world);
    const ShardedModel sharded = fully_shard(module, world);
    EXPECT_THAT([&] { checkpointer.add("model", sharded); }, throws("named 'model/wte'"));
  });
}

TEST_F(Faults, StorageThatRanksDoNotShareIsNamed) {
  once_on_ranks(2, [&](const World& world) {
    const fs::path own = folder_ / std::to_string(world.rank());
    fs::create_directory(own);
    fs::current_path(own);
    TrainingRun run(world, small);
    EXPECT_THAT([&] { run.checkpointer.save("saved"); }, throws("needs storage that all share"));
    EXPECT_FALSE(fs::exists("saved"));
  });
}

TEST_F(Faults, AnyDamageToAnyFileIsNamedAndChangesNothing) {
  once_on_ranks(3, [&](const World& world) {
    TrainingRun run(world, small);
    run.checkpointer.add_file("config.json", "{}");
    run.train_to(1);
    run.checkpointer.save(folder_ / "step-1");
    run.train_to(2);
    run.checkpointer.save(folder_ / "step-2");
    run.train_to(3);
    for (const char* name :
         {"model-00002-of-00003.safetensors", "model.safetensors.index.json", "config.json",
          "training/rank-2.safetensors", "training/manifest.json"}) {
      const fs::path file = folder_ / "step-2" / name;
      const std::string good = read_bytes(file);
      const auto flip = [&](std::size_t at) {
        std::string bad = good;
        bad[at] ^= 1;
        return [&file, bad] { write_bytes(file, bad); };
      };
      for (const auto& damage : std::vector<std::function<void()>>{
               [&] { fs::remove(file); },
               [&] { write_bytes(file, good.substr(0, good.size() - 1)); },
               [&] { write_bytes(file, good + "x"); }, flip(1), flip(good.size() / 2),
               flip(good.size() - 1)}) {
        on_rank_zero(world, damage);
        EXPECT_THAT([&] { run.checkpointer.load(folder_ / "step-2"); },
                    ThrowsMessage<DamagedFile>(HasSubstr(file.string())));
      }
      on_rank_zero(world, [&] { write_bytes(file, good); });
    }
    EXPECT_EQ(run.optimizer.step_count(), 3);
    run.train_to(4);
    run.expect_reference();

    on_rank_zero(world, [&] { fs::remove(folder_ / "step-2/training/rank-1.safetensors"); });
    ::testing::internal::CaptureStderr();
    EXPECT_EQ(run.checkpointer.load_newest(folder_), folder_ / "step-1");
    EXPECT_EQ(::testing::internal::GetCapturedStderr().ends_with(
                  "rank-1.safetensors' is damaged: it is missing\n"),
              world.rank() == 0);
    on_rank_zero(world, [&] { fs::remove(folder_ / "step-1/config.json"); });
    EXPECT_THAT([&] { run.checkpointer.load_newest(folder_); }, throws("is whole"));
  });
}

TEST_F(Faults, ACheckpointThatDoesNotFitIsRefusedAndChangesNothing) {
  once_on_ranks(2, [&](const World& world) {
    const fs::path saved = folder_ / "saved";
    TrainingRun first(world, small);
    first.checkpointer.add_shared("mine", [] { return ""; }, [](const std::string&) {});
    first.train_to(1);
    first.checkpointer.save(saved);
    const auto expect_refused = [&](TrainingRun& run, const std::string& message) {
      EXPECT_THAT([&] { run.checkpointer.load_newest(folder_); }, throws(message));
      EXPECT_EQ(run.optimizer.step_count(), 0);
      run.expect_reference();
    };
    TrainingRun wider(world, [] { return make_mlp(3, 9); });
    expect_refused(wider, "with shape [8], where [9] is needed");
    TrainingRun deeper(world, [] { return make_mlp(4, 8); });
    expect_refused(deeper, "Missing: 3.weight, 3.bias.");
    TrainingRun shallower(world, [] { return make_mlp(2, 8); });
    expect_refused(shallower, "Unexpected: 2.bias, 2.weight.");
    TrainingRun sgd(world, small, OptimizerKind::kMomentum);
    expect_refused(sgd, "AdamW with 2 groups, which does not fit SGD");
    TrainingRun two(world, small);
    two.checkpointer.add("second", wider.twins.sharded);
    expect_refused(two, "holds no model named 'second'");
    EXPECT_THAT([&] { two.checkpointer.load(saved, LoadOptions().skip({"third"})); },
                throws("cannot skip"));
    two.checkpointer.load(saved, LoadOptions().skip({"second"}));
    two.expect_reference();
    const Twins twins = make_twins(world, small);
    Optimizer fewer =
        make_optimizer(OptimizerKind::kAdamW, twins.sharded, {{twins.model.parameter("0.bias")}});
    Checkpointer part(world);
    part.add("optimizer", fewer);
    EXPECT_THAT([&] { part.load(saved); }, throws("other parameters in group 0"));
    TrainingRun picky(world, small);
    picky.checkpointer.add_shared(
        "mine", [] { return ""; },
        [&](const std::string&) {
          if (world.rank() == 1) throw std::runtime_error("not my run");
        });
    expect_refused(picky, "not my run");

    on_rank_zero(world, [&] {
      std::string text = read_bytes(saved / "training/manifest.json");
      write_bytes(saved / "training/manifest.json",
                  text.replace(text.find("\"version\":3"), 11, "\"version\":4"));
    });
    TrainingRun older(world, small);
    expect_refused(older, "manifest.json' has format version 4");
    EXPECT_THAT([&] { older.checkpointer.load(folder_); }, throws("is no checkpoint"));
  });
}

TEST_F(Faults, MisuseIsRefusedByName) {
  once_on_ranks(2, [&](const World& world) {
    TrainingRun run(world, small);
    Checkpointer& checkpointer = run.checkpointer;
    checkpointer.save(folder_ / "saved");
    EXPECT_THAT([&] { checkpointer.save(folder_ / "saved"); }, throws("exists already"));
    EXPECT_THAT([&] { checkpointer.save(folder_, SaveOptions().replace(true)); },
                throws("is no checkpoint"));
    EXPECT_THAT([&] { checkpointer.save(folder_ / ".."); }, throws("needs a name"));
    EXPECT_THAT([&] { checkpointer.save("a", SaveOptions().keep_last(0)); }, throws("keep_last"));
    EXPECT_THAT([&] { checkpointer.save("a", SaveOptions().hidden_tensors({"b"})); },
                throws("'b'"));
    EXPECT_THAT([&] { checkpointer.add("model", run.optimizer); }, throws("already"));
    EXPECT_THAT([&] { checkpointer.add("a/b", run.optimizer); }, throws("letters"));
    for (const char* name : {"../a", "/a", "training/a", "a.safetensors", ""}) {
      EXPECT_THAT([&] { checkpointer.add_file(name, ""); }, throws("cannot take a file"));
    }
    {
      const UnshardScope scope = run.twins.sharded.unshard();
      EXPECT_THAT([&] { checkpointer.load(folder_ / "saved"); }, throws("unshard() scope"));
    }
    if (world.rank() == 1) checkpointer.add("again", run.optimizer);
    EXPECT_THAT([&] { checkpointer.save(folder_ / "b"); }, throws("rank 1 has added other things"));
    EXPECT_THAT(names_in(folder_), ElementsAre("saved"));
  });
}

TEST_F(Faults, ADiskThatFillsAtAnyWriteLeavesTheEarlierCheckpoint) {
  once_on_ranks(2, [&](const World& world) {
    TrainingRun run(world, small);
    run.checkpointer.add_file("config.json", "{}");
    run.train_to(1);
    run.checkpointer.save(folder_ / "step-1");
    std::atomic<int> writes_left = 0;
    for (const bool background : {false, true}) {
      for (const int unlucky : {0, 1}) {
        internal::set_io_fault([&](IoCall call, const fs::path&, std::size_t&) {
          return call == IoCall::kWrite && world.rank() == unlucky && writes_left-- <= 0 ? ENOSPC
                                                                                         : 0;
        });
        for (int writes = 0;; ++writes) {
          writes_left = writes;
          try {
            run.checkpointer.save(folder_ / "other", SaveOptions().background(background));
            run.checkpointer.wait();
            EXPECT_GT(writes, 8);
            break;
          } catch (const Error& error) {
            EXPECT_THAT(error.what_without_backtrace(),
                        AllOf(HasSubstr(folder_.string()), HasSubstr("No space left")));
          }
          on_rank_zero(world, [&] { EXPECT_THAT(names_in(folder_), ElementsAre("step-1")); });
        }
        on_rank_zero(world, [&] { fs::remove_all(folder_ / "other"); });
      }
    }
    run.train_to(2);
    run.checkpointer.load(folder_ / "step-1");
    run.expect_reference();
  });
}

TEST_F(Faults, AFailedBackgroundSaveThatNobodyAwaitsFailsTheWorld) {
  expect_all_fail(2, {"rank 1", "File too large"}, [&](const World& world) {
    {
      TrainingRun run(world, [] { return make_mlp(2, 128); });
      if (world.rank() == 1) {
        std::signal(SIGXFSZ, SIG_IGN);
        const rlimit limit{100'000, 100'000};
        setrlimit(RLIMIT_FSIZE, &limit);
      }
      run.checkpointer.save(folder_ / "saved", SaveOptions().background(true));
    }
    world.barrier();
  });
  EXPECT_FALSE(fs::exists(folder_ / "saved"));
}

TEST_F(Faults, ShortReadsAndWritesAndNoExchangeOfNames) {
  once_on_ranks(2, [&](const World& world) {
    std::atomic<int> calls = 0;
    internal::set_io_fault([&](IoCall call, const fs::path& path, std::size_t& bytes) {
      bytes = std::min<std::size_t>(bytes, 61);
      if (call == IoCall::kRename && fs::exists(path)) return EINVAL;
      return call != IoCall::kRemove && ++calls % 7 == 0 ? EINTR : 0;
    });
    TrainingRun run(world, small);
    for (const int steps : {1, 2}) {
      run.train_to(steps);
      run.checkpointer.save(folder_ / "saved", SaveOptions().replace(true));
    }
    run.train_to(3);
    run.checkpointer.load(folder_ / "saved");
    EXPECT_EQ(run.optimizer.step_count(), 2);
    run.expect_reference();
    EXPECT_THAT(names_in(folder_), ElementsAre("saved"));
  });
}

// Each life loads the newest checkpoint and saves two more, until a rank is killed at a random I/O
// call. Set LOCKSTEP_TEST_RUNS for more kills.
TEST_F(Faults, AfterAKillAtAnyPointTheNewestCheckpointIsWhole) {
  const char* runs = std::getenv("LOCKSTEP_TEST_RUNS");
  const int wanted = runs == nullptr ? 12 : std::stoi(runs);
  const fs::path output = folder_ / "output";
  const fs::path last_saved = folder_ / "last saved";
  write_bytes(last_saved, "0");
  std::mt19937 random(1);
  for (int kills = 0, life = 0; kills <= wanted && !HasFailure(); ++life) {
    const int victim = static_cast<int>(random() % 3);
    const int fatal_call = static_cast<int>(random() % (victim == 0 ? 170 : 70));
    const bool is_doomed = life > 0 && kills < wanted;
    const auto outcomes = launch_world({.ranks = 3}, [&](const World& world) {
      TrainingRun run(world, small);
      EXPECT_EQ(run.checkpointer.load_newest(output).has_value(), life > 0);
      EXPECT_GE(run.optimizer.step_count(), std::stoi(read_bytes(last_saved)));
      run.expect_reference();
      if (HasFailure()) throw Error("wrong checkpoint");
      std::atomic<int> calls = 0;
      internal::set_io_fault([&](IoCall, const fs::path&, std::size_t&) {
        if (is_doomed && world.rank() == victim && calls++ == fatal_call) raise(SIGKILL);
        return 0;
      });
      for (int i = 0; i < 2; ++i) {
        const std::int64_t step = run.optimizer.step_count() + 1;
        run.train_to(step);
        // Each name comes twice, so that every other save replaces a checkpoint.
        run.checkpointer.save(output / ("step-" + std::to_string(step / 2)),
                              SaveOptions().keep_last(1).replace(true).background(life % 2 == 1));
        run.checkpointer.wait();
        on_rank_zero(world, [&] { write_bytes(last_saved, std::to_string(step)); });
      }
    });
    if (outcomes[victim].signal != SIGKILL) expect_success(outcomes);
    for (const Outcome& outcome : outcomes) {
      EXPECT_FALSE(outcome.overran);
      for (const char* sign : {"wrong checkpoint", "damaged"}) {
        EXPECT_THAT(outcome.output, ::testing::Not(HasSubstr(sign)));
      }
    }
    if (outcomes[victim].signal == SIGKILL || kills == wanted) ++kills;
  }
  EXPECT_EQ(names_in(output).size(), 1) << "no draft is left";
}

}  // namespace
}  // namespace lockstep::testing
