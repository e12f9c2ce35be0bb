#include "lockstep/fsdp/checkpoint/weights.h"

#include <memory>
#include <system_error>

#include <algorithm>
#include <cmath>
#include "absl/strings/str_cat.h"
#include "lockstep/collectives/consensus.h"
#include "lockstep/fsdp/checkpoint/archive.h"
#include "lockstep/fsdp/checkpoint/contents.h"
#include "lockstep/fsdp/checkpoint/export.h"
#include "lockstep/fsdp/checkpoint/format/manifest.h"
#include "lockstep/fsdp/checkpoint/format/peft.h"
#include "lockstep/fsdp/checkpoint/format/series.h"
#include "lockstep/fsdp/checkpoint/loading/model_load.h"
#include "lockstep/fsdp/checkpoint/loading/opening.h"
#include "lockstep/fsdp/checkpoint/sections/adapters.h"
#include "lockstep/fsdp/engine/engine.h"
#include "lockstep/fsdp/model_access.h"

namespace lockstep {
namespace internal {
namespace {

namespace fs = std::filesystem;

// As transformers does, this prefers a single file to an index.
fs::path weights_in(const fs::path& folder) {
  std::error_code error;
  for (const char* name : {kWeightsName, kIndexName}) {
    if (fs::exists(folder / name, error)) return folder / name;
  }
  const bool has_pickle = fs::exists(folder / "pytorch_model.bin", error) ||
                          fs::exists(folder / "pytorch_model.bin.index.json", error);
  throw Error(absl::StrCat(
      "'", folder.string(), "' has neither ", kWeightsName, " nor ", kIndexName,
      has_pickle ? ". To convert pytorch_model.bin, load it in transformers and save it again"
                 : ""));
}

// What a path turns out to be. Finding out does not communicate.
struct Weights {
  fs::path file{};  // Empty if they are all hidden in a checkpoint.
  bool is_archive = false;
  std::optional<SafetensorsIndex> index{};
  std::optional<Manifest> manifest{};  // Of the checkpoint that they lie in.
};

Weights identify(const fs::path& path) {
  Weights weights;
  if (internal::is_checkpoint(path)) {
    weights.manifest = read_manifest(path / kManifestName);
    if (!weights.manifest->files.contains(kWeightsName) &&
        !weights.manifest->files.contains(kIndexName))
      return weights;
  }
  std::error_code error;
  weights.file = fs::is_directory(path, error) ? weights_in(path) : path;
  weights.is_archive = is_archive(weights.file);
  if (weights.is_archive) return weights;
  if (weights.file.extension() == ".json") weights.index = read_safetensors_index(weights.file);
  const fs::path folder = weights.file.parent_path();
  if (!weights.manifest && internal::is_checkpoint(folder))
    weights.manifest = read_manifest(folder / kManifestName);
  return weights;
}

TensorStore open_weights(Runtime& runtime, const fs::path& path) {
  Weights weights;
  all_or_none(runtime, [&] { weights = identify(path); });
  if (weights.is_archive) return open_archive(runtime, path);
  if (weights.file.empty()) return {path, check_and_list(runtime, path, *weights.manifest).tensors};

  const std::vector<fs::path> files =
      weights.index ? weights.index->files() : std::vector{weights.file};
  std::vector<StoredTensor> tensors = list_tensors(runtime, files).tensors;
  if (weights.index) all_or_none(runtime, [&] { tensors = weights.index->select(tensors); });
  // A checkpoint's weights have checksums. Its other files are no concern here.
  if (weights.manifest) {
    check_files(runtime, weights.file.parent_path(), *weights.manifest, [&](const fs::path& file) {
      return file == weights.file || std::ranges::binary_search(files, file);
    });
  }
  return {weights.file, std::move(tensors)};
}

// A checkpoint whose weights are hidden has its training state in the same files.
WeightOptions without_training_state(WeightOptions options) {
  return options.rename(
      [own = options.rename()](const std::string& stored) -> std::optional<std::string> {
        if (is_reserved(stored)) return std::nullopt;
        return own ? own(stored) : stored;
      });
}

void apply(Runtime& runtime, const ModelLoad& loading) {
  loading.apply();
  runtime.channel().barrier("the end of a load");
}

WeightReport load(ModelState& model, const fs::path& path, const WeightOptions& options) {
  Runtime& runtime = model.context.runtime;
  const TensorStore store = open_weights(runtime, path);
  std::optional<ModelLoad> loading;
  all_or_none(runtime, [&] {
    const bool is_hidden = internal::is_checkpoint(store.path());
    loading
        .emplace(model, store, is_hidden ? without_training_state(options) : options,
                 ModelLoad::MayLack::kAllAdapters)
        .check_ties();
    if (is_hidden && loading->fills_adapters()) require_same_lora_scale(model.context, "", store);
  });
  apply(runtime, *loading);
  return loading->report();
}

void require_adapter_fits(const ModelContext& model, const fs::path& folder) {
  const std::optional<LoraOptions>& own = model.settings.lora;
  const LoraOptions stored = read_adapter_config(folder);
  if (!own || own->rank() != stored.rank() ||
      std::abs((scale_of(*own) / scale_of(stored)) - 1) > 1e-6) {
    throw Error(absl::StrCat(
        "the adapter in '", folder.string(), "' has rank ", stored.rank(), " and alpha ",
        *stored.alpha(), ", unlike the model. Shard it with lora(read_adapter_options(folder))"));
  }
  model.require_values();
}

void load_peft(ModelState& model, const fs::path& folder) {
  Runtime& runtime = model.context.runtime;
  all_or_none(runtime, [&] { require_adapter_fits(model.context, folder); });
  const TensorStore store = open_weights(runtime, folder / kAdapterWeightsName);
  std::optional<ModelLoad> loading;
  all_or_none(runtime, [&] {
    loading.emplace(model, store, WeightOptions(), ModelLoad::MayLack::kFrozenAndLocal);
  });
  apply(runtime, *loading);
}

// Holds the meeting of a public call on a model's files.
void meet(const char* call, const ShardedModel& model, const fs::path& path,
          const std::string& more, CallSite site, absl::FunctionRef<void(ModelState&)> body) {
  ModelState& state = ModelAccess::engine(model)->state();
  meet_everyone(state.context.runtime,
                absl::StrCat(call, "('", path.string(), "') on model #", state.context.id, more),
                site, [&] { body(state); });
}

}  // namespace
}  // namespace internal

using internal::ModelState;
namespace fs = std::filesystem;

WeightReport load_weights(const ShardedModel& model, const fs::path& path,
                          const WeightOptions& options, CallSite site) {
  WeightReport report;
  internal::meet("load_weights", model, path, options.strict() ? "" : ", not strict", site,
                 [&](ModelState& state) { report = internal::load(state, path, options); });
  return report;
}

std::map<std::string, c10::ScalarType> stored_dtypes(const fs::path& path) {
  const internal::Weights weights = internal::identify(path);
  std::vector<fs::path> files = weights.index ? weights.index->files() : std::vector{weights.file};
  if (weights.file.empty()) files = internal::tensor_files_of(path, *weights.manifest);
  std::map<std::string, c10::ScalarType> dtypes;
  for (const fs::path& file : files) {
    for (const internal::StoredTensor& tensor : internal::read_safetensors_header(file)) {
      if (!internal::is_reserved(tensor.name)) dtypes[tensor.name] = tensor.dtype;
    }
  }
  return dtypes;
}

void export_weights(const ShardedModel& model, const fs::path& folder, const ExportOptions& options,
                    CallSite site) {
  internal::meet("export_weights", model, folder, c10::str(", in ", options.dtype()), site,
                 [&](ModelState& state) { internal::write_export(state, folder, options); });
}

void save_adapter(const ShardedModel& model, const fs::path& folder, CallSite site) {
  internal::meet("save_adapter", model, folder, "", site,
                 [&](ModelState& state) { internal::write_adapter(state, folder); });
}

LoraOptions read_adapter_options(const fs::path& folder) {
  return internal::read_adapter_config(folder);
}

void load_adapter(const ShardedModel& model, const fs::path& folder, CallSite site) {
  internal::meet("load_adapter", model, folder, "", site,
                 [&](ModelState& state) { internal::load_peft(state, folder); });
}

void save_archive(const torch::nn::Module& module, const ShardedModel& model, const fs::path& path,
                  CallSite site) {
  internal::meet("save_archive", model, path, "", site,
                 [&](ModelState& state) { internal::write_archive(module, state, path); });
}

}  // namespace lockstep
