// Ranks that repeat themselves agree ahead, and any of them may still do something else.

#include <chrono>
#include <thread>

#include "lockstep/collectives/world_access.h"
#include "lockstep/lockstep.h"
#include "lockstep/tests/support/ranks.h"
#include "lockstep/tests/support/scenario.h"

namespace lockstep::testing {
namespace {

// By then every rank has taken its path twice with prefetching.
constexpr int kStepsToLearn = 3;

std::int64_t rounds_so_far(const World& world) {
  return internal::WorldAccess::runtime(world).channel().folds();
}

std::int64_t steady_rounds(const World& world, int blocks, int micro_batches,
                           Strategy strategy = Strategy::kZero3) {
  const auto [plain, model, sharded] = make_twins(
      world, [=] { return make_mlp(blocks); },
      [=](ShardOptions& options) { options.strategy(strategy); });
  AdamW optimizer(sharded);
  std::int64_t before = 0;
  for (int step = 0; step <= kStepsToLearn; ++step) {
    before = rounds_so_far(world);
    optimizer.zero_grad();
    for (int i = 0; i < micro_batches; ++i) sharded.backward(model.loss({}), 3);
    sharded.clip_grad_norm_(1);
    optimizer.step();
  }
  return rounds_so_far(world) - before;
}

TEST(Agenda, ASteadyStepTakesFourRoundsWhateverItsSize) {
  expect_success(launch_world({3},
                              [](const World& world) {
                                EXPECT_EQ(steady_rounds(world, 12, 1), 4);
                                EXPECT_EQ(steady_rounds(world, 120, 1), 4);
                                EXPECT_EQ(steady_rounds(world, 12, 8), 4);
                                EXPECT_EQ(steady_rounds(world, 12, /*micro_batches=*/world.rank()),
                                          4);
                                EXPECT_EQ(steady_rounds(world, 12, 2, Strategy::kDdp), 4);
                              },
                              {.mode = StreamMode::kPlain}));
}

// Thrown at the point where a rank leaves its path.
struct Stop : std::exception {};

enum class Departure : std::uint8_t { kStops, kTakesADetour, kJoins };

// A chain of layers, with a point before each in forward and in backward, and one at either end.
class Chain {
 public:
  static constexpr int kLayers = 4;
  static constexpr int kPoints = (2 * kLayers) + 1;

  explicit Chain(const TestModel& model) : model_(model) {}

  // Calls `at_point` at the `point`th, if it is one of them.
  void run(std::uint64_t seed, int point, const std::function<void()>& at_point) const {
    const c10::Device device = model_.parameters().front().device();
    at::Tensor x = random_values({2, 8}, seed).to(device).requires_grad_();
    for (int layer = 0; layer < kLayers; ++layer) {
      if (point == layer) at_point();
      x = apply(layer, x);
      if (point == (2 * kLayers) - 1 - layer)
        x.register_hook([at_point](const at::Tensor& /*gradient*/) { at_point(); });
    }
    x.square().sum().backward();
    if (point == 2 * kLayers) at_point();
  }

  at::Tensor apply(int layer, const at::Tensor& x) const {
    const std::string name = std::to_string(layer);
    return at::linear(x, model_.parameter(name + ".weight"), model_.parameter(name + ".bias"))
        .tanh();
  }

 private:
  const TestModel& model_;
};

// Rank 1 leaves in the step after the first that was agreed ahead. Returns whether it goes on.
bool run_rank(const TestModel& model, int rank, int step, int point, Departure departure) {
  const Chain chain(model);
  const bool leaves = rank == 1 && step == kStepsToLearn + 1;
  try {
    chain.run((10 * step) + rank, leaves ? point : -1, [&] {
      if (departure != Departure::kTakesADetour) throw Stop();
      // It needs a unit out of turn, and only then goes on.
      const c10::AutoGradMode no_grad(false);
      chain.apply((point + 2) % Chain::kLayers,
                  at::ones({1, 8}, model.parameters().front().options()));
    });
  } catch (const Stop&) {
    return departure != Departure::kJoins;
  }
  return true;
}

void expect_exact(const World& world, Strategy strategy, int point, Departure departure) {
  SCOPED_TRACE(c10::str("point ", point, ", departure ", static_cast<int>(departure), ", strategy ",
                        static_cast<int>(strategy)));
  constexpr int kSteps = kStepsToLearn + 3;
  const auto [plain, model, sharded] = make_twins(
      world, [] { return make_mlp(Chain::kLayers); },
      [=](ShardOptions& options) { options.strategy(strategy); });
  sharded.set_gradient_divide_factor(1);
  Optimizer optimizer = make_optimizer(OptimizerKind::kMomentum, sharded);
  Join join(world);
  for (int step = 0; step < kSteps; ++step) {
    const std::int64_t before = rounds_so_far(world);
    if (!run_rank(model, world.rank(), step, point, departure)) break;
    optimizer.step();
    if (step == kStepsToLearn) {
      EXPECT_EQ(rounds_so_far(world) - before, 2);
    }
  }
  join.finish();

  const auto reference = make_reference_optimizer(OptimizerKind::kMomentum, plain);
  std::vector<bool> is_active(world.size(), true);
  for (int step = 0; step < kSteps; ++step) {
    reference->zero_grad();
    for (int rank = 0; rank < world.size(); ++rank) {
      if (is_active[rank]) is_active[rank] = run_rank(plain, rank, step, point, departure);
    }
    reference->step();
  }
  expect_same_weights(model, plain);
}

TEST(Agenda, ARankMayLeaveItAtEveryPoint) {
  expect_success(launch_world({3, std::chrono::seconds(240)}, [](const World& world) {
    for (const Strategy strategy : {Strategy::kZero3, Strategy::kDdp}) {
      for (int point = 0; point < Chain::kPoints; ++point) {
        for (const Departure departure :
             {Departure::kStops, Departure::kTakesADetour, Departure::kJoins}) {
          expect_exact(world, strategy, point, departure);
        }
      }
    }
  }));
}

TEST(Agenda, AStepMayOutlastTheTimeOutWhileAJoinedRankServesIt) {
  expect_success(launch_world(
      {2},
      [](const World& world) {
        const auto [plain, model, sharded] = make_twins(world, [] { return make_mlp(); });
        AdamW optimizer(sharded);
        Join join(world);
        for (int step = 0; world.rank() == 0 && step < kStepsToLearn + 2; ++step) {
          for (int i = 0; i < 8; ++i) {
            model.loss({}).backward();
            if (step == kStepsToLearn + 1)
              std::this_thread::sleep_for(std::chrono::milliseconds(900));
          }
          optimizer.step();
        }
        join.finish();
        EXPECT_EQ(optimizer.step_count(), kStepsToLearn + 2);
      },
      {.options = test_options().timeout(std::chrono::seconds(6))}));
}

TEST(Agenda, SoMayOneRanksEvaluationWhileAnotherWaitsToGoOn) {
  expect_success(launch_world({2},
                              [](const World& world) {
                                const auto [plain, model, sharded] =
                                    make_twins(world, [] { return make_mlp(6); });
                                AdamW optimizer(sharded);
                                for (int step = 0; step < kStepsToLearn + 2; ++step) {
                                  for (int i = 0; world.rank() == 0 && i < 8; ++i) {
                                    const c10::AutoGradMode no_grad(false);
                                    model.loss({});
                                    if (step == kStepsToLearn + 1)
                                      std::this_thread::sleep_for(std::chrono::milliseconds(900));
                                  }
                                  model.loss({}).backward();
                                  optimizer.step();
                                }
                                EXPECT_EQ(optimizer.step_count(), kStepsToLearn + 2);
                              },
                              {.options = test_options().timeout(std::chrono::seconds(6))}));
}

TEST(Agenda, AGroupsCallMayFollowAZeroGradThatOnlySomeHaveActedOn) {
  on_ranks(3, [](const World& world) {
    const auto [plain, model, sharded] = make_twins(world, [] { return make_mlp(); });
    AdamW optimizer(sharded);
    for (int step = 0; step < kStepsToLearn + 2; ++step) {
      model.zero_grad();
      if (world.rank() > 0) model.loss({}).backward();
      const at::Tensor count = at::ones({}, world.device());
      world.group(world.rank() < 2 ? std::vector{0, 1} : std::vector{2}).all_reduce(count);
      EXPECT_EQ(count.item<int>(), world.rank() < 2 ? 2 : 1);
      optimizer.step();
    }
  });
}

}  // namespace
}  // namespace lockstep::testing
