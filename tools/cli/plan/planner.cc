#include "lockstep/tools/cli/plan/planner.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "lockstep/tools/cli/plan/rules.h"

namespace lockstep::internal::cli {
namespace {

// In a micro-batch, on each rank. More gain nothing.
constexpr std::int64_t kMostGpuTokens = 16384;
constexpr std::int64_t kMostCpuTokens = 1024;
constexpr int kMostStages = 64;
constexpr int kMostTensorRanks = 16;
// Predictions cannot tell smaller gains from none. So each doubling of an axis must gain this much,
// which keeps pipelines short and teams small.
constexpr double kWorthDoubling = 0.02;

double merit_seconds(const Plan& plan) {
  const Recipe& recipe = plan.recipe;
  const double doublings = std::log2(recipe.stages * recipe.context * recipe.tensor) +
                           (recipe.offload == Offload::kNone ? 0 : 1);
  return plan.time.total() * (1 + (kWorthDoubling * doublings));
}

std::vector<int> divisors_of(std::int64_t number, std::int64_t most) {
  std::vector<int> divisors{1};
  for (int divisor = 2; divisor <= std::min(number, most); ++divisor) {
    if (number % divisor == 0) divisors.push_back(divisor);
  }
  return divisors;
}

class Search {
 public:
  explicit Search(const Question& question) : question_(question) {}

  Answer run() && {
    try_from(kStages, {.work = question_.work, .ranks = question_.hardware.ranks});
    for (auto& [layout, plan] : by_layout_) answer_.best.push_back(std::move(plan));
    std::ranges::stable_sort(answer_.best, &Plan::is_better_than);
    if (answer_.best.size() > 3) answer_.best.resize(3);
    return std::move(answer_);
  }

 private:
  // The earlier knobs of `recipe` are set.
  std::vector<int> values_for(Knob knob, const Recipe& recipe) const {
    if (const std::optional<int> given = question_.given.at(knob)) return {*given};
    const Hardware& hardware = question_.hardware;
    const int teams = std::max(1, recipe.teams());
    switch (knob) {
      case kStages:
        return divisors_of(teams, kMostStages);
      case kContext:
        // A little beyond the rule, so that it can be named.
        return divisors_of(teams, std::max<std::int64_t>(2, recipe.work.seq_len / 2048));
      case kTensor:
        return divisors_of(teams, kMostTensorRanks);
      case kStrategy:
        return {0, 1, 2, 3};
      case kReplicas:
        return divisors_of(teams, teams / 2);
      case kExpertRanks:
        return divisors_of(recipe.ranks / recipe.stages, question_.model.expert_count);
      case kSchedule:
        return recipe.stages > 1 ? std::vector{0, 1, 2} : std::vector{0};
      case kRecompute:
        return {0, 1};
      case kOffload: {
        std::vector<int> tiers{static_cast<int>(Offload::kNone)};
        if (hardware.on_gpu) tiers.push_back(static_cast<int>(Offload::kCpu));
        if (hardware.has_disk) tiers.push_back(static_cast<int>(Offload::kNvme));
        return tiers;
      }
      default:
        return divisors_of(recipe.work.samples_per_step / teams,
                           (hardware.on_gpu ? kMostGpuTokens : kMostCpuTokens) * recipe.context *
                               recipe.tensor / recipe.work.seq_len);
    }
  }

  void try_from(Knob knob, Recipe recipe) {
    for (const int value : values_for(knob, recipe)) {
      set(recipe, knob, value);
      if (knob + 1 < kKnobCount) {
        try_from(static_cast<Knob>(knob + 1), recipe);
      } else {
        judge(recipe);
      }
    }
  }

  void judge(const Recipe& recipe) {
    const auto& [model, hardware, work, given] = question_;
    if (const std::string_view obstacle = obstacle_to(recipe, model); !obstacle.empty()) {
      if (answer_.obstacle.empty()) answer_.obstacle = obstacle;
      return;
    }
    Plan plan{recipe, predict_memory(model, hardware, recipe),
              predict_time(model, hardware, recipe), rules_broken_by(recipe, model, hardware)};
    const bool host_has_room =
        plan.memory.offloaded * hardware.ranks_per_node <= 0.87 * hardware.host_memory;
    if (recipe.offload == Offload::kCpu && !host_has_room && !given[kOffload]) return;
    plan.fits = plan.memory.total() <= hardware.usable();
    // With no ranks to shard over, all strategies are the same layout.
    const int strategy = recipe.teams() * recipe.context > 1 ? value_of(recipe, kStrategy) : 0;
    keep_better(by_layout_,
                {recipe.stages, recipe.context, recipe.tensor, recipe.expert_ranks, strategy},
                plan);
    for (int knob = 0; knob < kKnobCount; ++knob)
      keep_better(answer_.rivals.at(knob), value_of(recipe, static_cast<Knob>(knob)), plan);
  }

  template <typename Plans>
  static void keep_better(Plans& plans, const typename Plans::key_type& key, const Plan& plan) {
    Plan& kept = plans.try_emplace(key, plan).first->second;
    if (plan.is_better_than(kept)) kept = plan;
  }

  const Question& question_;
  std::map<std::array<int, 5>, Plan> by_layout_;
  Answer answer_;
};

}  // namespace

bool Plan::is_better_than(const Plan& other) const {
  if (fits != other.fits) return fits;
  if (!fits) return memory.total() < other.memory.total();
  if (broken_rules.size() != other.broken_rules.size())
    return broken_rules.size() < other.broken_rules.size();
  return merit_seconds(*this) < merit_seconds(other);
}

Answer search(const Question& question) { return Search(question).run(); }

}  // namespace lockstep::internal::cli
