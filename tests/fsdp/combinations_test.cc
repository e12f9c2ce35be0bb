// Features drawn at random, each combination against the unsharded reference. A new feature joins
// the draw.

#include "lockstep/tests/support/dice.h"
#include "lockstep/tests/support/mixture.h"
#include "lockstep/tests/support/ranks.h"
#include "lockstep/tests/support/scenario.h"
#include "lockstep/tests/support/scratch.h"

namespace lockstep::testing {
namespace {

OffloadPolicy random_offload(Dice& dice, const std::filesystem::path& folder) {
  switch (dice.below(6)) {
    case 0:
      return CPUOffloadPolicy().pin_memory(!dice.one_in(3));
    case 1:
      return CPUOffloadPolicy().optimizer_only(true);
    case 2:
    case 3:
      return NVMeOffloadPolicy(folder).host_budget_bytes(1 << 20).shards_in_host_memory(
          dice.one_in(3));
    default:
      return {};
  }
}

Scenario random_scenario(std::uint64_t seed, int ranks, const std::filesystem::path& folder) {
  Dice dice(seed);
  const FusedModel model{.recomputes = dice.one_in(2),
                         .keeps_products = dice.one_in(2),
                         .is_partly_frozen = dice.one_in(3),
                         .sequence_parallel = dice.one_in(2)};
  const auto axis_size = [&](int left) { return left > 1 && dice.one_in(3) ? 2 + (left % 2) : 1; };
  const int stages = axis_size(ranks);
  const bool is_layered = stages > 1 || dice.one_in(8);
  const int tensor_size = axis_size(ranks / stages);
  const int context_size = axis_size(ranks / stages / tensor_size);
  const int team_size = stages * tensor_size * context_size;
  const int teams = ranks / team_size;
  const bool is_fused = team_size == 1 || (tensor_size < 3 && !dice.one_in(3));
  const CutModel cut{.groups = 1 + dice.below(2),
                     .sequence_parallel = model.sequence_parallel,
                     .recomputes = model.recomputes};
  // The longer runs come to agree ahead.
  const int most_steps = dice.one_in(3) ? 6 : 3;
  std::vector<int> steps(teams);
  for (int& count : steps) count = dice.below(most_steps + 1);
  steps[dice.below(teams)] = most_steps;
  Scenario scenario{.model =
                        [=] {
                          if (is_layered) return make_layered(model);
                          return is_fused ? make_fused(model) : make_cut(cut);
                        },
                    .epochs = {make_epoch(steps, 1 + dice.below(is_layered ? 5 : 2), seed)},
                    .optimizer = dice.one_in(2) ? OptimizerKind::kAdamW : OptimizerKind::kMomentum,
                    .sync_last_only = dice.one_in(2),
                    .all_reduce_last_only = dice.one_in(2),
                    .tensor_size = tensor_size,
                    .context_size = context_size,
                    .token_dimension = dice.below(2),
                    .stages = stages};
  if (is_layered) scenario.pipeline = static_cast<PipelineSchedule>(dice.below(4));
  if (dice.one_in(3))
    scenario.optimizer = dice.one_in(2) ? OptimizerKind::kLamb : OptimizerKind::kLambPerTensor;
  if (dice.one_in(5)) scenario.optimizer = OptimizerKind::kMuon;
  if (dice.one_in(2)) scenario.clip = 0.5;
  // A cut changes the order of a sum, and so its rounding: teams_test has half precision.
  if (dice.one_in(2) && team_size == 1 && !is_layered)
    scenario.compute_dtype = dice.one_in(2) ? at::kBFloat16 : at::kHalf;
  const auto strategy = dice.one_in(2) ? Strategy::kZero3 : static_cast<Strategy>(dice.below(4));
  if (strategy != Strategy::kDdp && teams % 2 == 0 && dice.one_in(2)) scenario.replicas = 2;
  scenario.configure = [strategy, offload = random_offload(dice, folder)](ShardOptions& options) {
    options.strategy(strategy).offload(offload);
  };
  const bool mixes = !scenario.compute_dtype && dice.one_in(3);
  if (mixes) {
    scenario.model = [model] {
      return make_mixture({.recomputes = model.recomputes,
                           .freezes_experts = model.is_partly_frozen,
                           .sequence_parallel = model.sequence_parallel});
    };
    const int sharing = strategy == Strategy::kDdp ? 1 : ranks / stages / scenario.replicas;
    if (!dice.one_in(4)) scenario.expert_ranks = sharing == 4 && dice.one_in(2) ? 2 : sharing;
  }
  if (!scenario.compute_dtype && dice.one_in(2)) {
    std::vector<std::string> targets{"wide", "second"};
    if (is_fused) targets = {"0", "1"};
    if (is_layered || mixes) targets = {"up", "down"};
    scenario.lora = LoraOptions(1 + dice.below(3), targets).alpha(3).fan_in_fan_out(dice.one_in(2));
  }
  return scenario;
}

class Combinations : public ScratchTest, public ::testing::WithParamInterface<int> {};
INSTANTIATE_TEST_SUITE_P(Ranks, Combinations, ::testing::Values(1, 2, 3, 4));

TEST_P(Combinations, EqualTheReference) {
  const int draws = runs_or(60) / 4;
  expect_success(
      launch_world({GetParam(), std::chrono::seconds(60 + (5 * draws))}, [&](const World& world) {
        for (int draw = 0; draw < draws; ++draw) {
          SCOPED_TRACE(c10::str("draw ", draw));
          expect_parity(world, random_scenario((draw * 10) + world.size(), world.size(), folder_));
        }
      }));
}

}  // namespace
}  // namespace lockstep::testing
