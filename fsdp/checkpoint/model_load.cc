#include "lockstep/fsdp/checkpoint/model_load.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <map>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "lockstep/fsdp/checkpoint/contents.h"

namespace lockstep::internal {
namespace {

constexpr std::size_t kMostNamesShown = 20;

std::string list(const char* kind, const std::vector<std::string>& names) {
  if (names.empty()) return "";
  const std::size_t shown = std::min(names.size(), kMostNamesShown);
  return absl::StrCat(
      " ", kind, ": ", absl::StrJoin(std::span(names).first(shown), ", "),
      shown < names.size() ? absl::StrCat(" and ", names.size() - shown, " more") : "", ".");
}

}  // namespace

ModelLoad::ModelLoad(Engine& engine, const TensorStore& store, const WeightOptions& options)
    : engine_(engine), store_(store) {
  engine.pager().check_unpinned();
  std::map<std::string, at::Tensor> targets;
  const std::vector<NamedTensor> names = engine.names();
  for (const NamedTensor& named : names) targets.emplace(named.name, named.tensor);

  std::map<const c10::TensorImpl*, Pair> filled;
  for (const auto& [stored_name, source] : store.tensors()) {
    const std::optional<std::string> name =
        options.rename() ? options.rename()(stored_name) : stored_name;
    if (!name) continue;
    const auto target = targets.find(*name);
    if (target == targets.end()) {
      report_.unexpected.push_back(*name);
      continue;
    }
    const Pair pair{target->second, &source, options.transpose() && options.transpose()(*name)};
    require_fit(source, pair.target.sizes(), pair.target.scalar_type(), pair.transposed);
    const auto [first, is_new] = filled.emplace(pair.target.unsafeGetTensorImpl(), pair);
    if (is_new) {
      pairs_.push_back(pair);
    } else {
      ties_.emplace_back(first->second, pair);
    }
  }
  for (const NamedTensor& named : names) {
    if (filled.emplace(named.tensor.unsafeGetTensorImpl(), Pair()).second) {
      report_.missing.push_back(named.name);
    }
  }
  if (options.strict() && !(report_.missing.empty() && report_.unexpected.empty())) {
    throw Error(absl::StrCat("'", store.path().string(), "' does not match the model.",
                             list("Missing", report_.missing),
                             list("Unexpected", report_.unexpected)));
  }
}

void ModelLoad::check_ties() const {
  for (const auto& [first, second] : ties_) {
    if (as_bytes(values_of(first)).equal(as_bytes(values_of(second)))) continue;
    throw Error(absl::StrCat("'", store_.path().string(), "' holds different values for '",
                             first.source->name, "' and '", second.source->name,
                             "', which are one tensor in the model"));
  }
}

void ModelLoad::apply() const {
  const Layout& layout = engine_.layout();
  engine_.overwrite_shards([&] {
    for (const auto& [target, source, transposed] : pairs_) {
      if (const std::optional<int> index = layout.find(target)) {
        const Flat& flat = layout.flat_of(*index);
        store_.read_owned(*source, transposed, layout.parameters[*index], flat.owned,
                          layout.shard_of(*index), *engine_.context().offloader);
      } else {
        target.copy_(store_.read_whole(*source, transposed));
        engine_.local_tensors().note_loaded(target, /*stands_for_all=*/true);
      }
    }
  });
}

at::Tensor ModelLoad::values_of(const Pair& pair) const {
  const Layout& layout = engine_.layout();
  const std::optional<int> index = layout.find(pair.target);
  if (!index) {
    return store_.read_whole(*pair.source, pair.transposed).to(pair.target.dtype()).contiguous();
  }
  const Flat& flat = layout.flat_of(*index);
  const Parameter& parameter = layout.parameters[*index];
  at::Tensor values = at::empty({parameter.range.within(flat.owned).size()}, flat.master_dtype);
  store_.read_owned(*pair.source, pair.transposed, parameter, flat.owned, {values, Tier::kHost},
                    *engine_.context().offloader);
  return values;
}

}  // namespace lockstep::internal
