#include "lockstep/tools/cli/plan/stage_load.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <tuple>

#include "lockstep/fsdp/stages/simulator.h"

namespace lockstep::internal::cli {
namespace {

struct Outcome {
  double bubble;
  double live_on_first;
  double live_on_last;
};

// Runs the real timetable, once for each that is asked for.
const Outcome& outcome_of(const Recipe& recipe) {
  constexpr std::array kSchedules{PipelineSchedule::k1F1B, PipelineSchedule::kInterleaved,
                                  PipelineSchedule::kZeroBubble, PipelineSchedule::kGPipe};
  static std::map<std::tuple<Schedule, int, int>, Outcome> known;
  // By then it is steady.
  const int count =
      static_cast<int>(std::min<std::int64_t>(recipe.accumulate(), 4L * recipe.stages));
  const auto [found, is_new] = known.try_emplace({recipe.schedule, recipe.stages, count});
  if (!is_new) return found->second;
  const double legs = recipe.legs_per_stage();
  const Simulation run =
      simulate(make_timetable(kSchedules.at(static_cast<int>(recipe.schedule)), recipe.stages,
                              recipe.stages * recipe.legs_per_stage(), count));
  return found->second = {run.bubble * count, run.most_live.front() / legs,
                          run.most_live.back() / legs};
}

}  // namespace

std::vector<StageLoad> stage_loads(const ModelSize& model, const Recipe& recipe) {
  if (recipe.stages == 1) return {{model.layers, model.root, true}};
  // Stages are balanced by their parameters, among which the embedding hardly counts.
  const double head = model.head() / (model.block + model.experts);
  const double on_last = std::max(0.0, std::round(((model.layers + head) / recipe.stages) - head));
  const double on_others = std::ceil((model.layers - on_last) / (recipe.stages - 1));
  Outcome outcome = outcome_of(recipe);
  if (recipe.schedule == Schedule::kGPipe)
    outcome.live_on_first = outcome.live_on_last = static_cast<double>(recipe.accumulate());
  return {{on_others, model.head(), false, outcome.live_on_first},
          {on_last, model.head(), true, outcome.live_on_last}};
}

double bubble_of(const Recipe& recipe) {
  return recipe.stages == 1 ? 0 : outcome_of(recipe).bubble;
}

}  // namespace lockstep::internal::cli
