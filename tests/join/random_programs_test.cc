// Generated programs: each must equal the unsharded reference, and repeat bit for bit when all
// delays are different. LOCKSTEP_TEST_RUNS asks for more of them.

#include <ATen/ops/cat.h>
#include <ATen/ops/full.h>

#include <random>
#include <thread>

#include <algorithm>
#include "lockstep/tests/support/dice.h"
#include "lockstep/tests/support/ranks.h"
#include "lockstep/tests/support/scenario.h"

namespace lockstep::testing {
namespace {

// Every team repeats its first step, so that they come to agree ahead, and then stray.
void add_repeats(Dice& dice, Epoch& epoch) {
  const int repeats = 4 + dice.below(2);
  for (RankEpoch& windows : epoch) {
    if (windows.empty()) continue;
    const Window first = windows.front();
    windows.insert(windows.begin(), repeats, first);
  }
}

Epoch random_epoch(Dice& dice, int teams, bool allow_no_items) {
  Epoch epoch(teams);
  for (RankEpoch& windows : epoch) {
    windows.resize(dice.below(5));
    for (Window& window : windows) {
      window.resize(dice.below(4));
      for (Batch& batch : window) {
        batch = {dice.seed(), dice.below(4) + (allow_no_items ? 0 : 1),
                 static_cast<unsigned>(dice.below(path::kEarlyExit))};
        if (dice.one_in(8)) batch.path |= path::kEarlyExit;
      }
    }
  }
  if (dice.one_in(3)) add_repeats(dice, epoch);
  return epoch;
}

// One of the user's collectives, checked against the ranks that must be active at this step.
void random_collective(const World& world, const Epoch& epoch, std::size_t step, Dice dice) {
  std::vector<int> active;
  for (int rank = 0; rank < world.size(); ++rank) {
    if (step < epoch[rank * epoch.size() / world.size()].size()) active.push_back(rank);
  }
  const at::Tensor value = at::full({}, world.rank());
  switch (dice.below(8)) {
    case 0:
      world.all_reduce(value, ReduceOp::kMax);
      EXPECT_EQ(value.item<int>(), active.back());
      break;
    case 1:
      world.broadcast(value, kFirstActiveRank);
      EXPECT_EQ(value.item<int>(), active.front());
      break;
    case 2:
      EXPECT_EQ(at::cat(world.all_gather(value)).numel(), active.size());
      break;
    case 3:
      world.barrier();
      break;
    case 4: {
      std::vector<int> alike;  // The ranks of this one's parity.
      for (int rank = world.rank() % 2; rank < world.size(); rank += 2) alike.push_back(rank);
      world.group(alike).all_reduce(value.fill_(1));
      EXPECT_EQ(value.item<int>(), std::ranges::count_if(active, [&](int rank) {
                  return rank % 2 == world.rank() % 2;
                }));
      break;
    }
    default:
      break;
  }
}

Scenario random_scenario(std::uint64_t seed, int teams, int team_size) {
  Dice dice(seed);
  const CutModel kind{.groups = 1 + dice.below(2),
                      .sequence_parallel = dice.one_in(2),
                      .frozen_tower = dice.one_in(3),
                      .recomputes = dice.one_in(3)};
  Scenario scenario{.model = [kind] { return make_cut(kind); },
                    .epochs = {},
                    .optimizer = static_cast<OptimizerKind>(dice.below(3)),
                    .divisor = static_cast<Divisor>(dice.below(3)),
                    .sync_last_only = dice.one_in(2),
                    .tensor_size = team_size};
  if (team_size > 1 && dice.one_in(3)) std::swap(scenario.tensor_size, scenario.context_size);
  for (int epochs = 1 + dice.below(2); epochs > 0; --epochs) {
    scenario.epochs.push_back(random_epoch(dice, teams, scenario.divisor == Divisor::kWeight));
  }
  scenario.epochs[0][dice.below(teams)].push_back({{dice.seed()}});  // So that something trains.
  if (dice.one_in(2)) scenario.clip = 0.5;
  if (dice.one_in(2)) scenario.schedule = cosine_schedule(2, 8, 0.1);
  const auto strategy = dice.one_in(2) ? Strategy::kZero3 : static_cast<Strategy>(dice.below(4));
  if (strategy != Strategy::kDdp && teams % 2 == 0 && dice.one_in(3)) scenario.replicas = 2;
  scenario.all_reduce_last_only = dice.one_in(2);
  const bool has_halves = teams / scenario.replicas % 2 == 0;
  scenario.configure = [strategy, budget = dice.below(4) * 1000,
                        reshards = has_halves && dice.one_in(3)](ShardOptions& options) {
    options.strategy(strategy);
    if (strategy != Strategy::kZero3) return;
    if (budget > 0) options.gather_budget_bytes(budget);
    if (reshards) options.reshard_group_size(2);
  };
  scenario.in_each_step = [seed, epochs = scenario.epochs](const World& world, std::size_t epoch,
                                                           std::size_t step) {
    // Ranks drift apart differently in every run, which must change nothing.
    std::this_thread::sleep_for(std::chrono::microseconds(std::random_device()() % 300));
    random_collective(world, epochs[epoch], step, Dice(seed + (100 * epoch) + step));
  };
  return scenario;
}

struct Shape {
  int teams;
  int team_size;
};

class RandomPrograms : public ::testing::TestWithParam<Shape> {};
INSTANTIATE_TEST_SUITE_P(Teams, RandomPrograms,
                         ::testing::Values(Shape{2, 1}, Shape{3, 1}, Shape{4, 1}, Shape{6, 1},
                                           Shape{1, 2}, Shape{2, 2}, Shape{3, 2}, Shape{2, 3}),
                         [](const auto& info) {
                           return c10::str(info.param.teams, "Of", info.param.team_size);
                         });

TEST_P(RandomPrograms, EqualTheReferenceAndRepeatExactly) {
  const int teams = GetParam().teams;
  const int team_size = GetParam().team_size;
  const int programs = runs_or(24) / 4;
  const Launch options{teams * team_size, std::chrono::seconds(120 + (5 * programs))};
  expect_success(launch_ranks(options, [&](int /*rank*/) {
    const auto run_all = [&](const WorldSetup& setup) {
      const World world = init_for_test(setup);
      std::vector<at::Tensor> results;
      for (int program = 0; program < programs; ++program) {
        SCOPED_TRACE(c10::str("program ", program));
        const Trained trained = expect_parity(
            world, random_scenario((program * 100) + (teams * 10) + team_size, teams, team_size));
        std::vector<at::Tensor> weights;
        for (const at::Tensor& p : trained.model.parameters())
          weights.push_back(p.detach().flatten());
        results.push_back(at::cat(weights));
      }
      return at::cat(results);
    };
    const at::Tensor first = run_all({.delay_seed = 1});
    EXPECT_TRUE(is_close(run_all({.delay_seed = 2}), first));
  }));
}

}  // namespace
}  // namespace lockstep::testing
