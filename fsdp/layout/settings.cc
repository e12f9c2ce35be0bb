#include "lockstep/fsdp/layout/settings.h"

#include <algorithm>
#include <array>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "lockstep/fsdp/options_access.h"

namespace lockstep::internal {
namespace {

constexpr const char* kShard = "shard";
constexpr const char* kReplicate = "replicate";
constexpr const char* kTensor = "tensor";
constexpr const char* kContext = "context";
constexpr const char* kPipeline = "pipeline";

std::string name_of(Strategy strategy) {
  constexpr std::array kNames{"ZeRO-3", "ZeRO-2", "ZeRO-1", "DDP"};
  return kNames.at(static_cast<std::size_t>(strategy));
}

std::string name_of(PipelineSchedule schedule) {
  constexpr std::array kNames{"GPipe", "1F1B", "interleaved 1F1B", "zero-bubble"};
  return kNames.at(static_cast<std::size_t>(schedule));
}

void require_zero3(Strategy strategy, const char* option) {
  if (strategy == Strategy::kZero3) return;
  throw Error(absl::StrCat(option, " contradicts the strategy ", name_of(strategy),
                           ", which keeps parameters gathered"));
}

Mesh mesh_of(const ShardOptions& options, const World& world) {
  const bool ddp = options.strategy() == Strategy::kDdp;
  if (!options.mesh()) return {world, {{ddp ? kReplicate : kShard}}};
  // Rebuilt, in case it was made for another world.
  Mesh mesh(world, options.mesh()->dimensions());
  for (const Mesh::Dimension& dimension : mesh.dimensions()) {
    if (std::ranges::count(std::array{kPipeline, kReplicate, kShard, kContext, kTensor},
                           dimension.name) > 0)
      continue;
    throw Error(
        absl::StrCat("fully_shard knows the mesh dimensions 'pipeline', 'replicate', 'shard', "
                     "'context' and 'tensor', not '",
                     dimension.name, "'"));
  }
  if (ddp && mesh.size(kShard) > 1) {
    throw Error(
        "the strategy DDP shards nothing, which contradicts a mesh with a 'shard' dimension");
  }
  return mesh;
}

void check_dtype(const char* name, std::optional<at::ScalarType> dtype) {
  constexpr std::array kSupported{at::kDouble, at::kFloat, at::kBFloat16, at::kHalf};
  if (!dtype || std::ranges::count(kSupported, *dtype) > 0) return;
  throw Error(c10::str("MixedPrecisionPolicy::", name,
                       " must be Double, Float, BFloat16 or Half, not ", *dtype));
}

// A unit also takes the options that are given for `alias`.
UnitOptions options_for(const std::string& path, const std::string& alias,
                        const ShardOptions& options) {
  UnitOptions unit;
  unit.mixed_precision(options.mixed_precision());
  if (!path.empty()) {
    unit.reshard_after_forward(options.reshard_after_forward())
        .reshard_group_size(options.reshard_group_size());
  }
  for (const auto& [pattern, own] : OptionsAccess::overrides(options)) {
    if (!path_matches(pattern, path) && !path_matches(pattern, alias)) continue;
    if (own.mixed_precision()) unit.mixed_precision(own.mixed_precision());
    // The two say one thing between them, so they are replaced together.
    if (own.reshard_after_forward() || own.reshard_group_size()) {
      unit.reshard_after_forward(own.reshard_after_forward())
          .reshard_group_size(own.reshard_group_size());
    }
  }
  return unit;
}

void check_resharding(Strategy strategy, std::optional<bool> reshard, std::optional<int> group_size,
                      int shards) {
  if (reshard == true) require_zero3(strategy, "reshard_after_forward(true)");
  if (!group_size) return;
  require_zero3(strategy, "reshard_group_size");
  if (reshard == false) throw Error("reshard_group_size contradicts reshard_after_forward(false)");
  if (*group_size < 1 || shards % *group_size != 0) {
    throw Error(absl::StrCat("reshard_group_size is ", *group_size, ", which does not divide the ",
                             shards, " ranks that the model is sharded over"));
  }
}

UnitSettings resolve(const UnitOptions& unit, bool is_root, Strategy strategy,
                     const std::vector<int>& shards, int rank) {
  UnitSettings settings{*unit.mixed_precision()};
  check_dtype("param_dtype", settings.precision.param_dtype());
  check_dtype("reduce_dtype", settings.precision.reduce_dtype());
  check_dtype("output_dtype", settings.precision.output_dtype());
  const std::optional<int> size = unit.reshard_group_size();
  check_resharding(strategy, unit.reshard_after_forward(), size, static_cast<int>(shards.size()));
  // The root is used at both ends of a pass.
  settings.kept = strategy != Strategy::kZero3 ||
                  !unit.reshard_after_forward().value_or(size.has_value() || !is_root);
  if (size && *size < std::ssize(shards)) {
    const auto first =
        shards.begin() + ((std::ranges::find(shards, rank) - shards.begin()) / *size * *size);
    settings.reshard_ranks.assign(first, first + *size);
  }
  return settings;
}

std::pair<Axis, Axis> expert_axes(const Settings& settings, int ranks) {
  if (settings.strategy == Strategy::kDdp)
    throw Error("expert_parallel contradicts the strategy DDP, which shards nothing. Use ZeRO-1");
  const std::optional<Axis> all = settings.shard.joined_with(settings.tensor);
  if (!all)
    throw Error(
        "for expert_parallel, 'tensor' must come straight after 'shard' and 'context' in the mesh");
  if (all->size() % ranks != 0) {
    throw Error(absl::StrCat("expert_parallel is ", ranks, ", which does not divide the ",
                             all->size(), " ranks of shard x context x tensor"));
  }
  return all->split(ranks);
}

// The innermost, or else the root.
std::string unit_around(const std::string& path, const UnitPlan& plan) {
  std::string found;
  for (const UnitPlan::Unit& unit : plan.units) {
    if (path.starts_with(unit.name + ".") && unit.name.size() > found.size()) found = unit.name;
  }
  return found;
}

std::string name_of(std::optional<at::ScalarType> dtype) {
  return dtype ? c10::toString(*dtype) : "unchanged";
}

}  // namespace

Settings::Settings(const ShardOptions& chosen, const UnitPlan& plan, const World& world)
    : strategy(chosen.strategy()),
      tiers(chosen.offload()),
      rank(world.rank()),
      gather_budget_bytes(chosen.gather_budget_bytes()),
      all_gather(chosen.custom_all_gather()),
      reduce_scatter(chosen.custom_reduce_scatter()),
      reduce_hook(chosen.reduce_hook()),
      lora(chosen.lora()),
      caches_host_memory(chosen.cache_host_memory()) {
  const Mesh mesh = mesh_of(chosen, world);
  replicate = {mesh, kReplicate};
  shard = {mesh, kShard};
  tensor = {mesh, kTensor};
  context = {mesh, kContext};
  pipeline = {mesh, kPipeline};
  layers = chosen.pipeline();
  leg_sizes = plan.leg_sizes;
  Axis& summed = strategy == Strategy::kDdp ? replicate : shard;
  const std::optional<Axis> with_context = summed.joined_with(context);
  if (!with_context)
    throw Error(absl::StrCat("in the mesh, 'context' must come straight after '",
                             strategy == Strategy::kDdp ? kReplicate : kShard, "'"));
  summed = *with_context;
  cuts = plan_cuts(chosen, plan, tensor.size());
  if (chosen.expert_parallel() > 1)
    std::tie(expert_shard, expert) = expert_axes(*this, chosen.expert_parallel());
  for (const ExpertsLayer& layer : plan.experts) {
    for (const ExpertWeight& weight : layer.weights) {
      if (cut_of(weight.values))
        throw Error(absl::StrCat("a TensorParallelPlan cannot cut '",
                                 join_path(layer.path, weight.name),
                                 "', which is of an Experts layer"));
    }
  }
  is_sequence_parallel = tensor.size() > 1 && chosen.tensor_parallel()->sequence_parallel();
  check_resharding(strategy, chosen.reshard_after_forward(), chosen.reshard_group_size(),
                   shard.size());
  if (gather_budget_bytes) require_zero3(strategy, "gather_budget_bytes");
  if (gather_budget_bytes && pipeline.size() > 1)
    throw Error("gather_budget_bytes contradicts a pipeline, which gathers a whole stage");
  if (gather_budget_bytes.value_or(0) < 0) throw Error("gather_budget_bytes cannot be negative");
  if (strategy == Strategy::kDdp && (all_gather || reduce_scatter)) {
    throw Error(
        "custom_all_gather and custom_reduce_scatter contradict the strategy DDP, which has "
        "neither");
  }
  for (const auto& [pattern, own] : OptionsAccess::overrides(chosen)) {
    const auto matches = [&](const UnitPlan::Unit& unit) {
      return path_matches(pattern, unit.name);
    };
    if (std::ranges::none_of(plan.units, matches)) {
      throw Error(absl::StrCat("the pattern '", pattern, "' of unit_options matches no unit"));
    }
  }
  for (const UnitPlan::Unit& unit : plan.units) {
    const std::string alias = unit.is_spread ? unit_around(unit.name, plan) : unit.name;
    units.push_back(resolve(options_for(unit.name, alias, chosen), unit.name.empty(), strategy,
                            ranks_along(rank, {shard}), rank));
    if (unit.is_spread) units.back().reshard_ranks.clear();
  }
  fp8 = plan_fp8(plan, *this, world.device());
}

std::optional<Fp8Scaling> Settings::fp8_of(const at::Tensor& parameter) const {
  const auto found = fp8.find(parameter.unsafeGetTensorImpl());
  return found == fp8.end() ? std::nullopt : std::optional(found->second);
}

std::optional<Cut> Settings::cut_of(const at::Tensor& parameter) const {
  const auto found = cuts.find(parameter.unsafeGetTensorImpl());
  return found == cuts.end() ? std::nullopt : std::optional(found->second);
}

std::vector<std::string> Settings::describe(const UnitPlan& plan) const {
  const bool replicas_are_adjacent = replicate.size() > 1 && replicate.moved(0, 1) == 1;
  std::vector<std::string> lines{absl::StrCat(
      describe_strategy(), replicas_are_adjacent ? " on adjacent ranks" : "",
      all_gather ? ", a custom all-gather" : "", reduce_scatter ? ", a custom reduce-scatter" : "",
      reduce_hook ? ", a reduce hook" : "",
      lora ? absl::StrCat(", LoRA scaled by ", scale_of(*lora),
                          lora->fan_in_fan_out() ? " with fan_in_fan_out" : "")
           : "")};
  for (std::size_t i = 0; i < units.size(); ++i) {
    lines.push_back(absl::StrCat("unit '", plan.units[i].name, "' with param_dtype ",
                                 name_of(units[i].precision.param_dtype()), ", reduce_dtype ",
                                 name_of(units[i].precision.reduce_dtype()),
                                 " and reshard_group_size ", units[i].reshard_ranks.size()));
    for (const NamedTensor& parameter : plan.units[i].parameters) {
      if (const auto scaling = fp8_of(parameter.tensor))
        lines.push_back(absl::StrCat("'", parameter.name, "' in FP8, scaled per ",
                                     scaling == Fp8Scaling::kPerRow ? "row" : "tensor"));
      if (const auto cut = cut_of(parameter.tensor)) {
        lines.push_back(absl::StrCat(
            "'", parameter.name, "' cut along dimension ", cut->dimension, " in ", cut->groups,
            " groups", " over ranks ", absl::StrJoin(ranks_along(0, {tensor}), ", "),
            ", and sharded over ranks ", absl::StrJoin(ranks_along(0, {shard}), ", ")));
      }
    }
  }
  return lines;
}

std::string Settings::describe_strategy() const {
  return absl::StrCat(
      name_of(strategy), " (shards: ", shard.size(), ", replicas: ", replicate.size(),
      pipeline.size() > 1
          ? absl::StrCat(", stages: ", pipeline.size(), " under ", name_of(layers->schedule()),
                         " with ", absl::StrJoin(leg_sizes, " + "), " layers")
          : "",
      context.size() > 1 ? absl::StrCat(", context: ", context.size()) : "",
      tensor.size() > 1 ? absl::StrCat(", tensor: ", tensor.size(),
                                       is_sequence_parallel ? " with the sequence" : "")
                        : "",
      expert.size() > 1 ? absl::StrCat(", expert: ", expert.size()) : "", tiers.describe(), ")");
}

}  // namespace lockstep::internal
