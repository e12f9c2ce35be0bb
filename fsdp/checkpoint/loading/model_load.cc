#include "lockstep/fsdp/checkpoint/loading/model_load.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <map>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "lockstep/fsdp/checkpoint/format/peft.h"
#include "lockstep/fsdp/checkpoint/loading/shard_reader.h"
#include "lockstep/fsdp/checkpoint/slices.h"
#include "lockstep/fsdp/transfer/redistribute.h"
#include "lockstep/offload/memory.h"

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

ModelLoad::ModelLoad(ModelState& model, const TensorStore& store, const WeightOptions& options,
                     MayLack may_lack)
    : model_(model), store_(store) {
  model.shards.check_changeable();
  model.module.require_same_tensors();
  const Layout& layout = model.context.layout;
  std::map<std::string, at::Tensor> targets;
  std::vector<NamedTensor> names;
  for (const NamedTensor& named : model.names) names.push_back(named.now());
  for (const NamedTensor& named : names) targets.emplace(named.name, named.tensor);

  std::map<const c10::TensorImpl*, Pair> filled;
  std::map<std::string, const StoredTensor*> unpaired;
  for (const auto& [stored_name, source] : store.tensors()) {
    const bool is_pefts = model.context.settings.lora && !targets.contains(stored_name);
    const std::string plain_name = is_pefts ? from_peft_name(stored_name) : stored_name;
    const std::optional<std::string> name =
        options.rename() ? options.rename()(plain_name) : plain_name;
    if (!name) continue;
    const auto target = targets.find(*name);
    if (target == targets.end()) {
      unpaired.emplace(*name, &source);
      continue;
    }
    const Pair pair{target->second, &source,
                    (is_pefts && is_peft_matrix(stored_name)) ||
                        (options.transpose() && options.transpose()(*name))};
    const std::optional<int> index = layout.find(pair.target);
    require_fit(
        source,
        index ? at::IntArrayRef(layout.parameters[*index].whole_shape) : pair.target.sizes(),
        pair.target.scalar_type(), pair.transposed);
    fills_adapters_ |= index && layout.parameters[*index].is_adapter;
    const auto [first, is_new] = filled.emplace(pair.target.unsafeGetTensorImpl(), pair);
    if (is_new) {
      pairs_.push_back(pair);
    } else {
      ties_.emplace_back(first->second, pair);
    }
  }
  for (const at::Tensor& stack : pair_slices(unpaired, options)) {
    if (filled.emplace(stack.unsafeGetTensorImpl(), Pair()).second) continue;
    throw Error(absl::StrCat("'", store.path().string(), "' holds '",
                             layout.parameters[*layout.find(stack)].name,
                             "' twice: whole, and expert by expert"));
  }
  for (const auto& [name, source] : unpaired) report_.unexpected.push_back(name);
  for (const NamedTensor& named : names) {
    if (filled.emplace(named.tensor.unsafeGetTensorImpl(), Pair()).second &&
        !is_excused(named.tensor, may_lack)) {
      report_.missing.push_back(named.name);
    }
  }
  if (options.strict() && !(report_.missing.empty() && report_.unexpected.empty())) {
    throw Error(absl::StrCat("'", store.path().string(), "' does not match the model.",
                             list("Missing", report_.missing),
                             list("Unexpected", report_.unexpected)));
  }
}

std::vector<at::Tensor> ModelLoad::pair_slices(std::map<std::string, const StoredTensor*>& unpaired,
                                               const WeightOptions& options) {
  std::vector<at::Tensor> stacks;
  for (const Parameter& parameter : model_.context.layout.parameters) {
    const std::vector<Slice> slices = slices_of(parameter);
    std::vector<std::string> missing;
    for (const auto& [name, shape, range] : slices) {
      const auto found = unpaired.extract(name);
      if (found.empty()) {
        missing.push_back(name);
        continue;
      }
      const bool transposed = options.transpose() && options.transpose()(name);
      require_fit(*found.mapped(), shape, parameter.tensor.scalar_type(), transposed);
      pairs_.push_back({parameter.tensor, found.mapped(), transposed, range.begin});
    }
    if (missing.size() == slices.size()) continue;
    if (!missing.empty())
      throw Error(absl::StrCat("'", store_.path().string(), "' holds only some experts of '",
                               parameter.name, "'.", list("Missing", missing)));
    stacks.push_back(parameter.tensor);
  }
  return stacks;
}

bool ModelLoad::is_excused(const at::Tensor& missing, MayLack may_lack) const {
  const Layout& layout = model_.context.layout;
  const std::optional<int> index = layout.find(missing);
  if (!index) return may_lack == MayLack::kFrozenAndLocal;
  if (may_lack == MayLack::kAllAdapters)
    return layout.parameters[*index].is_adapter && !fills_adapters_;
  return may_lack != MayLack::kNothing && layout.is_frozen(*index);
}

void ModelLoad::check_ties() const {
  if (store_.is_rank_zeros()) return;  // libtorch has stored it once.
  const Layout& layout = model_.context.layout;
  const std::int64_t rank = model_.context.runtime.rank();
  const std::int64_t ranks = model_.context.runtime.size();
  for (const auto& [first, second] : ties_) {
    const std::optional<int> index = layout.find(first.target);
    const at::ScalarType dtype =
        index ? layout.flat_of(*index).master_dtype : first.target.scalar_type();
    const std::int64_t size = first.source->numel();
    const Range share{size * rank / ranks, size * (rank + 1) / ranks};
    const bool are_in_one_order = first.transposed == second.transposed;
    const auto bytes_in = [&](const Pair& pair) {
      const at::Tensor values = are_in_one_order
                                    ? store_.read(*pair.source, share)
                                    : store_.read_whole(*pair.source, pair.transposed).contiguous();
      return as_bytes(values.to(dtype));
    };
    if (bytes_in(first).equal(bytes_in(second))) continue;
    throw Error(absl::StrCat("'", store_.path().string(), "' holds different values for '",
                             first.source->name, "' and '", second.source->name,
                             "', which are one tensor in the model"));
  }
}

void ModelLoad::apply() const {
  const Layout& layout = model_.context.layout;
  ShardReader reader(model_.context, store_);
  std::vector<int> loaded;
  for (const Pair& pair : pairs_) {
    if (const std::optional<int> index = layout.find(pair.target)) {
      reader.add(*pair.source, pair.transposed, *index, layout.shard_of(*index), pair.first);
      loaded.push_back(*index);
    }
  }
  model_.shards.load(loaded, [&] {
    reader.read_all();
    for (const Pair& pair : pairs_) {
      if (layout.find(pair.target)) continue;
      pair.target.copy_(read_on_every_rank(pair));
      model_.local_tensors.note_loaded(pair.target, /*stands_for_all=*/true);
    }
  });
}

at::Tensor ModelLoad::read_on_every_rank(const Pair& pair) const {
  if (!store_.is_rank_zeros()) return store_.read_whole(*pair.source, pair.transposed);
  Runtime& runtime = model_.context.runtime;
  const at::Tensor values =
      at::empty(pair.source->shape, at::dtype(pair.source->dtype).device(runtime.device()));
  if (runtime.rank() == 0) values.copy_(store_.read_whole(*pair.source));
  broadcast(runtime, runtime.transport(), values, 0);
  return pair.transposed ? values.t() : values;
}

}  // namespace lockstep::internal
