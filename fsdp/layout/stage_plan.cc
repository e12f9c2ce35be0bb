#include "lockstep/fsdp/layout/stage_plan.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <set>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "lockstep/collectives/error.h"
#include "lockstep/fsdp/layout/balance.h"
#include "lockstep/fsdp/options_access.h"

namespace lockstep::internal {
namespace {

using Parameters = std::set<const c10::TensorImpl*>;

// A row that is looked up is not multiplied, but is still updated.
constexpr double kShareOfLookUp = 1.0 / 32;

bool lies_below(const std::string& pattern, const std::string& name) {
  for (std::size_t dot = name.find('.'); dot != std::string::npos; dot = name.find('.', dot + 1)) {
    if (path_matches(pattern, name.substr(0, dot))) return true;
  }
  return path_matches(pattern, name);
}

Parameters named_by(const std::vector<std::string>& patterns, const UnitPlan& plan) {
  Parameters found;
  for (const std::string& pattern : patterns) {
    bool has_matched = std::ranges::any_of(
        plan.module_paths, [&](const std::string& path) { return path_matches(pattern, path); });
    for (const NamedTensor& named : plan.names) {
      if (!lies_below(pattern, named.name)) continue;
      has_matched = true;
      found.insert(named.tensor.unsafeGetTensorImpl());
    }
    if (!has_matched)
      throw Error(absl::StrCat("the pattern '", pattern,
                               "' of the PipelinePlan matches no submodule or parameter"));
  }
  for (const NamedTensor& buffer : plan.buffers) found.erase(buffer.tensor.unsafeGetTensorImpl());
  for (const auto& [weight, a, b] : plan.lora.targets()) {
    if (found.contains(weight.unsafeGetTensorImpl()))
      found.insert({a.unsafeGetTensorImpl(), b.unsafeGetTensorImpl()});
  }
  return found;
}

double cost_of(const Parameters& parameters, const std::vector<at::Tensor>& looked_up) {
  std::int64_t elements = 0;
  std::int64_t in_tables = 0;
  for (const c10::TensorImpl* parameter : parameters)
    (std::ranges::count(looked_up, parameter, &at::Tensor::unsafeGetTensorImpl) > 0 ? in_tables
                                                                                    : elements) +=
        parameter->numel();
  return static_cast<double>(elements) + (kShareOfLookUp * static_cast<double>(in_tables));
}

std::vector<int> leg_sizes_for(const PipelinePlan& pipeline, const std::vector<double>& costs,
                               int stages) {
  const int entries = static_cast<int>(costs.size());
  if (pipeline.legs_per_stage() < 1) throw Error("legs_per_stage must be at least 1");
  if (stages == 1) return {entries};
  const std::int64_t legs =
      std::int64_t{stages} *
      (pipeline.schedule() == PipelineSchedule::kInterleaved ? pipeline.legs_per_stage() : 1);
  if (legs > entries) {
    throw Error(absl::StrCat("a pipeline of ", stages, " stages has ", legs,
                             " legs under this schedule, and the model only ", entries,
                             " layers, with its loss"));
  }
  const std::vector<int>& sizes = pipeline.leg_sizes();
  if (sizes.empty()) return balance(costs, static_cast<int>(legs));
  if (std::ssize(sizes) == legs && std::ranges::min(sizes) > 0 &&
      std::reduce(sizes.begin(), sizes.end(), std::int64_t{0}) == entries)
    return sizes;
  throw Error(absl::StrCat("leg_sizes must be ", legs, " positive numbers that add up to ", entries,
                           ", not ", absl::StrJoin(sizes, ", ")));
}

}  // namespace

void plan_stages(const ShardOptions& options, int stages, UnitPlan& plan) {
  if (!options.pipeline()) {
    if (stages > 1)
      throw Error("a mesh with the dimension 'pipeline' needs ShardOptions::pipeline");
    return;
  }
  const PipelinePlan& pipeline = *options.pipeline();
  auto entries = OptionsAccess::layers(pipeline);
  entries.push_back(OptionsAccess::loss(pipeline));
  if (std::ranges::any_of(entries, [](const auto& entry) { return !entry.run; }))
    throw Error("a PipelinePlan needs a loss, and a function for each layer");
  std::vector<Parameters> used;
  std::vector<double> costs;
  for (const auto& entry : entries) {
    used.push_back(named_by(entry.modules, plan));
    costs.push_back(entry.cost.value_or(
        cost_of(used.back(), costs.empty() ? plan.embeddings : std::vector<at::Tensor>())));
    if (!std::isfinite(costs.back()) || costs.back() < 0)
      throw Error(absl::StrCat("a layer's cost must be finite and 0 or more, not ", costs.back()));
  }
  plan.leg_sizes = leg_sizes_for(pipeline, costs, stages);

  std::map<const c10::TensorImpl*, std::set<int>> holders;
  auto next = used.begin();
  for (int leg = 0; leg < std::ssize(plan.leg_sizes); ++leg) {
    for (int i = 0; i < plan.leg_sizes[leg]; ++i) {
      for (const c10::TensorImpl* parameter : *next++) holders[parameter].insert(leg % stages);
    }
  }
  std::vector<UnitPlan::Unit> units;
  for (const UnitPlan::Unit& unit : plan.units) {
    std::map<std::set<int>, std::vector<NamedTensor>> by_stages;
    for (const NamedTensor& parameter : unit.parameters) {
      const std::set<int>& own = holders[parameter.tensor.unsafeGetTensorImpl()];
      if (own.empty()) {
        throw Error(absl::StrCat("no layer of the PipelinePlan names '", parameter.name,
                                 "' among its modules, so it would be on no stage"));
      }
      by_stages[own].push_back(parameter);
    }
    if (by_stages.empty()) units.push_back(unit);
    for (const auto& [own, members] : by_stages)
      units.push_back({unit.name, members, {own.begin(), own.end()}});
  }
  plan.units = std::move(units);
}

}  // namespace lockstep::internal
