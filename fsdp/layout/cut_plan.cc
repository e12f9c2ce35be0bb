#include "lockstep/fsdp/layout/cut_plan.h"

#include <algorithm>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "lockstep/collectives/error.h"
#include "lockstep/fsdp/options_access.h"

namespace lockstep::internal {
namespace {

using Way = OptionsAccess::Way;

Cut cut_for(const std::string& name, const at::Tensor& weight, std::int64_t dimension, Way way,
            std::int64_t groups, int members) {
  const std::int64_t size = weight.size(dimension);
  if (way == Way::kVocabulary && size >= members) return Cut::of(0, 1, size, members);
  if (groups >= 1 && size >= groups && size % (groups * members) == 0)
    return {dimension, groups, members};
  throw Error(absl::StrCat("cannot cut '", name, "': its ", size,
                           way == Way::kColumns ? " outputs" : " inputs", " do not divide among ",
                           members, " ranks",
                           groups == 1 ? "" : absl::StrCat(" in each of ", groups, " groups")));
}

}  // namespace

Cuts plan_cuts(const ShardOptions& options, const UnitPlan& plan, int members) {
  if (!options.tensor_parallel()) {
    if (members > 1)
      throw Error("a mesh with the dimension 'tensor' needs ShardOptions::tensor_parallel");
    return {};
  }
  std::map<std::string, at::Tensor> parameters;
  for (const NamedTensor& named : plan.names) {
    if (std::ranges::any_of(plan.parameters,
                            [&](const at::Tensor& each) { return each.is_same(named.tensor); }))
      parameters[named.name] = named.tensor;
  }
  Cuts cuts;
  const auto add = [&](const std::string& name, const at::Tensor& tensor, const Cut& cut) {
    if (cuts.emplace(tensor.unsafeGetTensorImpl(), cut).first->second != cut)
      throw Error(absl::StrCat("the TensorParallelPlan cuts '", name, "' in two ways"));
  };
  for (const auto& [pattern, way, groups] : OptionsAccess::entries(*options.tensor_parallel())) {
    bool has_matched = false;
    for (const auto& [name, weight] : parameters) {
      if (weight.dim() != 2 ||
          !(path_matches(pattern, name) || path_matches(pattern + ".weight", name)))
        continue;
      has_matched = true;
      const bool is_turned = way != Way::kVocabulary && options.tensor_parallel()->fan_in_fan_out();
      const Cut cut =
          cut_for(name, weight, (way == Way::kRows) == is_turned ? 0 : 1, way, groups, members);
      add(name, weight, cut);
      const std::size_t dot = name.rfind('.') + 1;
      const auto bias = parameters.find(
          name.substr(0, dot) + absl::StrReplaceAll(name.substr(dot), {{"weight", "bias"}}));
      const bool has_bias =
          bias != parameters.end() && bias->second.sizes().equals({weight.size(cut.dimension)});
      if (has_bias && way != Way::kRows) add(bias->first, bias->second, cut.along(0));
    }
    if (!has_matched)
      throw Error(absl::StrCat("the pattern '", pattern,
                               "' of the TensorParallelPlan matches no matrix, nor a submodule "
                               "with one as its weight. A * does not match a dot"));
  }
  for (const auto& [weight, a, b] : plan.lora.targets()) {
    const auto found = cuts.find(weight.unsafeGetTensorImpl());
    if (found == cuts.end()) continue;
    const bool cuts_inputs = found->second.dimension == (options.lora()->fan_in_fan_out() ? 0 : 1);
    cuts[(cuts_inputs ? a : b).unsafeGetTensorImpl()] = found->second.along(cuts_inputs ? 0 : 1);
  }
  return members > 1 ? cuts : Cuts();
}

}  // namespace lockstep::internal
