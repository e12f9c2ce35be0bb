#include "lockstep/fsdp/checkpoint/sections/model_section.h"

#include <algorithm>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "lockstep/fsdp/checkpoint/loading/model_load.h"
#include "lockstep/fsdp/checkpoint/sections/adapters.h"

namespace lockstep::internal {
namespace {

// Holds the name of the model whose tensors are the weights.
constexpr char kFirstModel[] = "checkpoint/first_model";

void refuse_reserved_names(ModelState& model) {
  const auto check = [](const std::string& name) {
    if (!is_reserved(name)) return;
    throw Error(absl::StrCat("a checkpoint cannot hold a tensor named '", name,
                             "', as it uses the part up to the slash itself"));
  };
  for (const Parameter& parameter : model.context.layout.parameters) check(parameter.name);
  for (const NamedTensor& local : model.local_tensors.list()) check(local.name);
}

std::string model_prefix(const std::string& name, bool is_first) {
  return is_first ? "" : absl::StrCat("model/", name, "/");
}

void collect_model(const std::string& name, ModelState& model, bool is_first, Contents& contents) {
  model.context.require_values();
  model.module.require_same_tensors();
  const std::string prefix = model_prefix(name, is_first);
  const Layout& layout = model.context.layout;
  for (int i = 0; i < layout.parameter_count(); ++i) {
    contents.sharded.push_back(
        {prefix + layout.parameters[i].name, is_first, &model.context, i, layout.shard_of(i)});
  }
  note_lora_scale(model.context, prefix, contents);
  if (is_first) contents.shared.push_back({kFirstModel, tensor_of_bytes(name)});
}

void agree_on_local_tensors(const std::string& prefix, ModelState& model, int source,
                            Contents& contents) {
  const bool has_stages = model.context.settings.pipeline.size() > 1;
  for (const auto& [chosen, own, is_changed] : model.local_tensors.choose(source)) {
    contents.shared.push_back({prefix + chosen.name, chosen.tensor, /*is_weight=*/prefix.empty()});
    // Under another layout, this rank may get a layer that it has never run.
    if (own.defined() && (is_changed || !has_stages))
      contents.per_rank.push_back({prefix + chosen.name, own});
  }
}

Section::Restore prepare_model(const std::string& name, ModelState& model,
                               const OpenCheckpoint& open) {
  const TensorStore& store = open.store;
  const StoredTensor* first = store.find(kFirstModel);
  const std::string first_name = first == nullptr ? "" : bytes_of(store.read_whole(*first));
  const std::string prefix = model_prefix(name, name == first_name);
  const auto own_name = [&](std::string_view stored) -> std::optional<std::string> {
    if (!absl::ConsumePrefix(&stored, prefix)) return std::nullopt;
    if (prefix.empty() && is_reserved(stored)) return std::nullopt;
    return std::string(stored);
  };
  if (std::ranges::none_of(store.tensors(),
                           [&](const auto& item) { return own_name(item.first).has_value(); })) {
    throw Error(absl::StrCat("'", store.path().string(), "' holds no model named '", name, "'"));
  }
  const bool needs_base = prefix.empty() && lacks_frozen(store);
  const ModelLoad loading(model, store, WeightOptions().rename(own_name),
                          needs_base ? ModelLoad::MayLack::kFrozen : ModelLoad::MayLack::kNothing);
  require_same_lora_scale(model.context, prefix, store);
  if (needs_base) require_same_frozen(model.context, store);

  std::vector<std::pair<at::Tensor, const StoredTensor*>> own;
  for (const NamedTensor& local : model.local_tensors.list()) {
    const StoredTensor* mine =
        store.find(rank_name(model.context.runtime.rank(), prefix + local.name));
    // With fewer ranks, the one whose version stands for all may be gone.
    if (mine == nullptr || model.context.runtime.size() < open.ranks) continue;
    require_fit(*mine, local.tensor.sizes(), local.tensor.scalar_type());
    own.emplace_back(local.tensor, mine);
  }
  return [loading, own, &store, &model] {
    loading.apply();
    for (const auto& [tensor, stored] : own) {
      tensor.copy_(store.read_whole(*stored));
      model.local_tensors.note_loaded(tensor, /*stands_for_all=*/false);
    }
  };
}

}  // namespace

Section model_section(const std::string& name, const std::shared_ptr<ModelState>& model,
                      bool is_first) {
  if (is_first) refuse_reserved_names(*model);
  return {.collect = [=](Contents& contents) { collect_model(name, *model, is_first, contents); },
          .prepare = [=](const OpenCheckpoint& open) { return prepare_model(name, *model, open); },
          .agree =
              [=](Contents& contents, const RankSet& active) {
                agree_on_local_tensors(model_prefix(name, is_first), *model, active.list().front(),
                                       contents);
              }};
}

}  // namespace lockstep::internal
