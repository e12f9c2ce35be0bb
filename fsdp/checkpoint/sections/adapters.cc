#include "lockstep/fsdp/checkpoint/sections/adapters.h"

#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>
#include <algorithm>
#include <set>
#include <vector>

#include "absl/strings/str_cat.h"
#include "lockstep/collectives/control/progress.h"
#include "lockstep/fsdp/checkpoint/format/peft.h"
#include "lockstep/fsdp/transfer/assemble.h"

namespace lockstep::internal {
namespace {

constexpr char kLoraScale[] = "checkpoint/lora_scale/";
constexpr char kFrozenSamples[] = "checkpoint/frozen_samples";
constexpr std::int64_t kSampleSize = 16;

// An optimizer's moments are sharded alike, under other names.
bool is_parameter_of(const ModelContext& model, const ShardedEntry& entry) {
  return entry.context == &model && entry.name == entry.shapes().name;
}

at::Tensor on_host(ModelContext& model, int parameter) {
  report_progress();
  return assemble(model, parameter, model.layout.shard_of(parameter)).cpu();
}

// Of the first values of each frozen parameter.
std::vector<Transfer> sample_transfers(ModelContext& model) {
  std::vector<Transfer> transfers;
  for (const int index : all_indices(model.layout.parameter_count())) {
    if (!model.layout.is_frozen(index)) continue;
    const Range first{0, std::min(kSampleSize, model.layout.parameters[index].whole_size())};
    transfers.push_back(
        from_shards(model, index, model.layout.shard_of(index), first, std::nullopt));
  }
  return transfers;
}

}  // namespace

void merge_adapters(ModelContext& model, Contents& contents) {
  for (ShardedEntry& entry : contents.sharded) {
    if (!is_parameter_of(model, entry)) continue;
    const Parameter& parameter = entry.shapes();
    if (parameter.is_adapter) entry.is_weight = false;
    if (parameter.is_adapter && parameter.name.ends_with(kLoraB)) {
      entry.change = [](const at::Tensor& values, const Range& /*range*/) {
        return at::zeros_like(values);
      };
    }
    if (!parameter.adapter) continue;
    // Half precision would round a small update away.
    entry.stored_dtype = at_least_float(entry.owned.dtype());
    entry.change = [adapter = *parameter.adapter, a = on_host(model, parameter.adapter->a),
                    b = on_host(model, parameter.adapter->b), width = parameter.whole_shape[1]](
                       const at::Tensor& values, const Range& range) {
      const Range rows{range.begin / width, (range.end + width - 1) / width};
      return range
          .view(adapter.update(a, b, rows).flatten(), {rows.begin * width, rows.end * width})
          .add(values);
    };
  }
}

void move_to_adapter_files(ModelContext& model, const std::string& folder, Contents& contents) {
  std::vector<WholeEntry> tensors;
  std::set<std::string> saved_modules;
  for (const int index : all_indices(model.layout.parameter_count())) {
    if (model.layout.is_frozen(index)) continue;
    const Parameter& parameter = model.layout.parameters[index];
    const at::Tensor values = on_host(model, index);
    if (!contents.is_source) continue;
    tensors.push_back(
        {to_peft_name(parameter.name), (parameter.is_adapter ? values.t() : values).contiguous()});
    if (!parameter.is_adapter)
      saved_modules.insert(parameter.name.substr(0, parameter.name.rfind('.')));
  }
  std::erase_if(contents.sharded, [&](const ShardedEntry& entry) {
    return is_parameter_of(model, entry) && !model.layout.is_frozen(entry.parameter);
  });
  if (!contents.is_source) return;
  contents.tensor_files[folder + kAdapterWeightsName] = std::move(tensors);
  contents.files[folder + kAdapterConfigName] =
      adapter_config_text(LoraOptions(*model.settings.lora)
                              .modules_to_save({saved_modules.begin(), saved_modules.end()}));
}

void leave_out_frozen(ModelContext& model, Contents& contents) {
  const std::vector<Transfer> transfers = sample_transfers(model);
  const at::Tensor samples = at::zeros({std::ssize(transfers), kSampleSize}, at::kDouble);
  redistribute(model.runtime, model.copy_group, transfers,
               [&](std::size_t i, const at::Tensor& values) {
                 samples[static_cast<std::int64_t>(i)].narrow(0, 0, values.numel()).copy_(values);
               });
  contents.shared.push_back({kFrozenSamples, samples});
  std::erase_if(contents.sharded, [&](const ShardedEntry& entry) {
    return is_parameter_of(model, entry) && model.layout.is_frozen(entry.parameter);
  });
}

void note_lora_scale(const ModelContext& model, const std::string& prefix, Contents& contents) {
  if (!model.settings.lora) return;
  contents.shared.push_back(
      {kLoraScale + prefix, at::scalar_tensor(scale_of(*model.settings.lora), at::kDouble)});
}

void require_same_lora_scale(const ModelContext& model, const std::string& prefix,
                             const TensorStore& store) {
  if (!model.settings.lora) return;
  const std::string name = kLoraScale + prefix;
  const double stored = store.find(name) == nullptr
                            ? 1
                            : store.read_whole(store.require(name, {}, at::kDouble)).item<double>();
  if (stored == scale_of(*model.settings.lora)) return;
  throw Error(absl::StrCat("the adapters in '", store.path().string(),
                           "' were trained with a LoRA alpha of ", stored,
                           " times their rank, not ", scale_of(*model.settings.lora), " times"));
}

bool lacks_frozen(const TensorStore& store) { return store.find(kFrozenSamples) != nullptr; }

void require_same_frozen(ModelContext& model, const TensorStore& store) {
  const auto refuse = [&] {
    throw Error(absl::StrCat("'", store.path().string(),
                             "' was saved without its frozen weights, and the model has others. "
                             "Load those first, with load_weights"));
  };
  if (model.awaits_load) refuse();
  const std::vector<Transfer> transfers = sample_transfers(model);
  const at::Tensor samples = store.read_whole(store.require(kFrozenSamples));
  if (!samples.sizes().equals({std::ssize(transfers), kSampleSize})) refuse();
  for (std::int64_t i = 0; i < std::ssize(transfers); ++i) {
    for (const auto& [member, part] : transfers[i].sources) {
      if (member != model.copy_group.rank()) continue;
      const at::Tensor mine = transfers[i].give().cpu();
      const at::Tensor stored = Part{{}, {0, kSampleSize}}.extract(part, samples[i]);
      if (!mine.equal(stored.to(mine.dtype()))) refuse();
    }
  }
}

}  // namespace lockstep::internal
