#include "lockstep/fsdp/layout/expert_plan.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "lockstep/collectives/error.h"

namespace lockstep::internal {

void plan_experts(int ranks, UnitPlan& plan) {
  if (ranks < 1) throw Error(absl::StrCat("expert_parallel must be at least 1, not ", ranks));
  if (ranks == 1) return;
  if (plan.experts.empty())
    throw Error("expert_parallel needs a model with a lockstep::Experts layer");

  for (const auto& [path, weights, function] : plan.experts) {
    const at::Tensor& first = weights.front().values;
    if (first.size(0) < ranks)
      throw Error(absl::StrCat("the ", first.size(0), " experts of '", path,
                               "' are too few for an expert_parallel of ", ranks));
    const auto unit = std::ranges::find_if(plan.units, [&](const UnitPlan::Unit& each) {
      return std::ranges::equal(each.parameters, weights,
                                [](const NamedTensor& own, const ExpertWeight& weight) {
                                  return own.tensor.is_same(weight.values);
                                });
    });
    if (unit == plan.units.end()) {
      throw Error(absl::StrCat("cannot spread the experts of '", path,
                               "': some of their weights are ignored, or tied to other modules"));
    }
    unit->is_spread = true;
  }
}

}  // namespace lockstep::internal
