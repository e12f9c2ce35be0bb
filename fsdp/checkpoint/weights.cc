#include "lockstep/fsdp/checkpoint/weights.h"

#include <memory>
#include <system_error>

#include <algorithm>
#include "absl/strings/str_cat.h"
#include "lockstep/collectives/consensus.h"
#include "lockstep/fsdp/checkpoint/archive.h"
#include "lockstep/fsdp/checkpoint/contents.h"
#include "lockstep/fsdp/checkpoint/format/manifest.h"
#include "lockstep/fsdp/checkpoint/format/series.h"
#include "lockstep/fsdp/checkpoint/loading/model_load.h"
#include "lockstep/fsdp/checkpoint/loading/opening.h"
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
  if (weights.file.empty()) {
    std::vector<StoredTensor> tensors = check_and_list(runtime, path, *weights.manifest).tensors;
    std::erase_if(tensors, [](const StoredTensor& tensor) { return is_reserved(tensor.name); });
    return {path, std::move(tensors)};
  }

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

WeightReport load(ModelState& model, const fs::path& path, const WeightOptions& options) {
  Runtime& runtime = model.context.runtime;
  const TensorStore store = open_weights(runtime, path);
  std::optional<ModelLoad> loading;
  all_or_none(runtime, [&] { loading.emplace(model, store, options).check_ties(); });
  loading->apply();
  runtime.channel().barrier("the end of a load");
  return loading->report();
}

}  // namespace
}  // namespace internal

WeightReport load_weights(const ShardedModel& model, const std::filesystem::path& path,
                          const WeightOptions& options, CallSite site) {
  internal::ModelState& state = internal::ModelAccess::engine(model)->state();
  WeightReport report;
  internal::meet_everyone(state.context.runtime,
                          absl::StrCat("load_weights('", path.string(), "') on model #",
                                       state.context.id, options.strict() ? "" : ", not strict"),
                          site, [&] { report = internal::load(state, path, options); });
  return report;
}

void save_archive(const torch::nn::Module& module, const ShardedModel& model,
                  const std::filesystem::path& path, CallSite site) {
  internal::ModelState& state = internal::ModelAccess::engine(model)->state();
  internal::meet_everyone(
      state.context.runtime,
      absl::StrCat("save_archive('", path.string(), "') on model #", state.context.id), site,
      [&] { internal::write_archive(module, state, path); });
}

}  // namespace lockstep
