// When ranks cannot go on together, each says promptly who did what.

#include <ATen/ops/ones.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <random>
#include <thread>

#include "lockstep/collectives/runtime.h"
#include "lockstep/collectives/world_access.h"
#include "lockstep/join/join.h"
#include "lockstep/tests/support/ranks.h"
#include "lockstep/tests/support/scenario.h"

namespace lockstep::testing {
namespace {

using std::chrono::seconds;

constexpr seconds kShortTimeout{4};
constexpr seconds kGrace{10};

WorldSetup impatient() { return {.options = test_options().timeout(kShortTimeout)}; }

TEST(Mismatch, OfShapesShowsEachRanksCallAndPlace) {
  const std::string here = " at tests/join/diagnosis_test.cc:";
  expect_all_fail(3,
                  {"different arguments", "rank 0 and rank 2: all_reduce(Float[2], sum)" + here,
                   "rank 1: all_reduce(Float[3], sum)" + here + std::to_string(__LINE__ + 1)},
                  [](const World& world) { world.all_reduce(at::ones({2 + (world.rank() % 2)})); });
}

TEST(Mismatch, OfClipLimits) {
  expect_all_fail(2, {"rank 0: clip_grad_norm_(all parameters, 1)", "parameters, 2)"},
                  [](const World& world) {
                    make_twins(world, make_gpt).sharded.clip_grad_norm_(1 + world.rank());
                  });
}

TEST(Mismatch, OfLearningRatesPointsToSchedules) {
  expect_all_fail(2, {"rank 0: step(lr=0.05", "rank 1: step(lr=0.5", "Optimizer::set_schedule"},
                  [](const World& world) {
                    const Twins twins = make_twins(world, make_gpt);
                    Optimizer optimizer = make_optimizer(OptimizerKind::kSgd, twins.sharded);
                    Join join(world);
                    if (world.rank() == 1) optimizer.param_groups()[0].options().set_lr(0.5);
                    optimizer.step();
                  });
}

TEST(Mismatch, WithARankThatHasLeft) {
  const auto outcomes = launch_world({2, kGrace}, [](const World& world) {
    if (world.rank() == 1) world.barrier();
  });
  expect_failure(outcomes[1], {"rank 0: the end of the program", "rank 1: barrier()"});
  EXPECT_THAT(outcomes[0].output, ::testing::HasSubstr("rank 1: barrier()"));
}

// Rank 1 does `misdeed`, while the others wait for it inside a Join.
std::vector<Outcome> with_rank_one(const std::function<void(const World&)>& misdeed) {
  return launch_world({3, kGrace}, [&](const World& world) {
    if (world.rank() == 1) return misdeed(world);
    Join join(world);
    if (world.rank() == 2) world.barrier();
    join.finish();
  });
}

void expect_others_fail(const std::vector<Outcome>& outcomes, int culprit,
                        const std::vector<std::string>& fragments) {
  for (int rank = 0; rank < std::ssize(outcomes); ++rank) {
    if (rank != culprit) expect_failure(outcomes[rank], fragments);
  }
}

TEST(Failure, AnUncaughtExceptionPassesItsMessageOn) {
  const auto outcomes = with_rank_one([](const World& world) {
    const Join join(world);
    std::thread([] { throw std::runtime_error("the disk is on fire"); }).join();
  });
  EXPECT_EQ(outcomes[1].signal, SIGABRT);
  expect_others_fail(outcomes, 1, {"rank 1 failed: the disk is on fire"});
}

TEST(Failure, AWorldErrorThatNothingCatchesEndsItsRank) {
  for (const Outcome& outcome : launch_world({2, kGrace}, [](const World& world) {
         // As in a main() without a try, nothing on this thread catches it.
         std::thread([&] {
           if (world.rank() == 0) world.barrier();
           Join(world).finish();
         }).join();
       })) {
    EXPECT_EQ(outcome.signal, SIGABRT) << outcome.output;
    EXPECT_THAT(outcome.output, ::testing::HasSubstr("different collective calls"));
  }
}

TEST(Failure, AnUncaughtExceptionEndsItsRankWhateverLocksItHolds) {
  const auto outcomes = with_rank_one([](const World& world) {
    // Wakers run under a lock that the relay needs, since it replaces this provisional reason.
    internal::Monitor& monitor = internal::WorldAccess::runtime(world).monitor();
    monitor.on_failure([] { throw std::runtime_error("under a lock"); });
    std::thread([&] { monitor.fail_provisionally("rank 1 failed: so far"); }).join();
  });
  EXPECT_EQ(outcomes[1].signal, SIGABRT);
  expect_others_fail(outcomes, 1, {"rank 1 failed: under a lock"});
}

TEST(Failure, ACatchOutsideTheJoinCanStillGiveTheReason) {
  const auto outcomes = with_rank_one([](const World& world) {
    try {
      const Join join(world);
      throw std::runtime_error("a bad sample");
    } catch (const std::exception& error) {
      world.abort(error.what());
    }
  });
  expect_others_fail(outcomes, 1, {"rank 1 failed: a bad sample"});
}

TEST(Failure, AJoinThatIsNotFinishedEndsTheOthers) {
  const auto outcomes = with_rank_one([](const World& world) { const Join join(world); });
  expect_others_fail(outcomes, 1,
                     {"rank 1 failed: it destroyed its Join without calling finish()"});
  EXPECT_THAT(outcomes[1].output, ::testing::HasSubstr("without calling finish()"));
}

TEST(Failure, ARankStuckInItsOwnCodeIsNamed) {
  const auto outcomes = launch_world(
      {6, kShortTimeout + kGrace, /*stuck_rank=*/5},
      [](const World& world) {
        world.all_reduce(at::ones({1}));
        while (world.rank() == 5) pause();
        world.barrier();
      },
      impatient());
  expect_others_fail(outcomes, 5,
                     {"timed out after 4s", "rank 5 is busy or stuck", "since all_reduce"});
}

TEST(Failure, NewsTravelsThroughARankThatIsBusy) {
  // Rank 5's only way to the others is through rank 1.
  const auto outcomes = launch_world({6, kGrace, /*stuck_rank=*/1}, [](const World& world) {
    world.barrier();
    while (world.rank() == 1) pause();
    if (world.rank() == 5) raise(SIGKILL);
    world.barrier();
  });
  for (const int rank : {0, 2, 3, 4}) expect_failure(outcomes[rank], {"rank 5 is gone"});
}

enum class Fault : std::uint8_t { kKill, kFreeze, kThrow };

// Trains until something goes wrong. The victim may be active or joined when it does.
void train_with_fault(const World& world, Fault fault, int victim, std::uint64_t seed) {
  std::mt19937_64 random(seed);
  // Units of a megabyte, so that faults also land in the middle of a transfer.
  const auto [plain, model, sharded] = make_twins(world, [] { return make_mlp(3, 360); });
  Optimizer optimizer = make_optimizer(OptimizerKind::kAdamW, sharded);
  const int joiner = static_cast<int>(random() % world.size());
  const bool is_victim = world.rank() == victim;
  if (is_victim && fault != Fault::kThrow) {
    std::thread([fault, delay = std::chrono::microseconds(random() % 300'000)] {
      std::this_thread::sleep_for(delay);
      kill(getpid(), fault == Fault::kKill ? SIGKILL : SIGSTOP);
    }).detach();
  }
  std::uint64_t countdown = 1 + (random() % 24);
  const auto maybe_throw = [&] {
    if (is_victim && fault == Fault::kThrow && --countdown == 0) throw Error("injected fault");
  };
  model.parameter("1.weight").register_hook([&](const at::Tensor&) { maybe_throw(); });
  try {
    Join join(world);
    const bool joins = world.rank() == joiner && !(is_victim && fault == Fault::kThrow);
    for (std::uint64_t step = 0; !joins || step < 2; ++step) {
      const at::Tensor loss = model.loss({step});
      maybe_throw();
      sharded.backward(loss, 3);
      maybe_throw();
      sharded.clip_grad_norm_(1);
      optimizer.step();
      maybe_throw();
    }
    join.finish();
  } catch (const c10::Error& error) {
    world.abort(error.what_without_backtrace());
    throw;
  }
}

// LOCKSTEP_TEST_RUNS asks for more.
TEST(Failure, AtRandomPointsEndsEveryRankAndNamesTheVictim) {
  const char* runs = std::getenv("LOCKSTEP_TEST_RUNS");
  for (int run = 0; run < (runs == nullptr ? 6 : std::stoi(runs)); ++run) {
    std::mt19937_64 random(run);
    const auto fault = static_cast<Fault>(run % 3);
    const int ranks = 2 + static_cast<int>(random() % 5);
    const int victim = run < 3 ? 0 : static_cast<int>(random() % ranks);
    SCOPED_TRACE(c10::str("run ", run, ": rank ", victim, " of ", ranks));
    const bool freezes = fault == Fault::kFreeze;
    const auto outcomes = launch_world(
        {ranks, freezes ? kShortTimeout + kGrace : kGrace, freezes ? victim : -1},
        [&](const World& world) { train_with_fault(world, fault, victim, run); },
        freezes ? impatient() : WorldSetup());
    constexpr std::array kSymptoms{" is gone", " does not respond", " failed: injected fault"};
    expect_others_fail(outcomes, victim,
                       {c10::str("rank ", victim, kSymptoms[run % 3]), "The last operations"});
  }
}

}  // namespace
}  // namespace lockstep::testing
