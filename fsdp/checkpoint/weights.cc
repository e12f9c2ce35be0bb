#include "lockstep/fsdp/checkpoint/weights.h"

#include <memory>
#include <set>
#include <system_error>

#include "absl/strings/str_cat.h"
#include "lockstep/fsdp/checkpoint/archive.h"
#include "lockstep/fsdp/checkpoint/consensus.h"
#include "lockstep/fsdp/checkpoint/contents.h"
#include "lockstep/fsdp/checkpoint/format/manifest.h"
#include "lockstep/fsdp/checkpoint/format/series.h"
#include "lockstep/fsdp/checkpoint/model_load.h"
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

std::unique_ptr<TensorStore> open_safetensors(const Runtime& runtime, const fs::path& file) {
  std::vector<StoredTensor> tensors =
      file.extension() == ".json" ? read_safetensors_index(file) : read_safetensors_header(file);
  // A checkpoint's weights have checksums. Its other files are no concern here.
  const fs::path folder = file.parent_path();
  if (internal::is_checkpoint(folder)) {
    std::set<fs::path> used = {file};
    for (const StoredTensor& tensor : tensors) used.insert(tensor.file);
    BlockChecker checker(runtime.rank(), runtime.size());
    for (const auto& [name, record] : read_manifest(folder / kManifestName).files) {
      if (used.contains(folder / name)) checker.check(folder / name, record);
    }
  }
  return std::make_unique<TensorStore>(file, std::move(tensors));
}

bool has_only_hidden_weights(const fs::path& folder) {
  if (!internal::is_checkpoint(folder)) return false;
  const auto files = read_manifest(folder / kManifestName).files;
  return !files.contains(kWeightsName) && !files.contains(kIndexName);
}

std::unique_ptr<TensorStore> open_hidden_weights(const Runtime& runtime, const fs::path& folder) {
  std::vector<StoredTensor> tensors =
      check_and_list(folder, read_manifest(folder / kManifestName), runtime.rank(), runtime.size());
  std::erase_if(tensors, [](const StoredTensor& tensor) { return is_reserved(tensor.name); });
  return std::make_unique<TensorStore>(folder, std::move(tensors));
}

WeightReport load(Engine& engine, const fs::path& path, const WeightOptions& options) {
  Runtime& runtime = engine.runtime();
  std::unique_ptr<TensorStore> store;
  all_or_none(runtime, [&] {
    if (has_only_hidden_weights(path)) {
      store = open_hidden_weights(runtime, path);
      return;
    }
    std::error_code error;
    const fs::path file = fs::is_directory(path, error) ? weights_in(path) : path;
    if (!is_archive(file)) store = open_safetensors(runtime, file);
  });
  const bool from_archive = !store;
  if (from_archive) store = open_archive(runtime, path);
  std::optional<ModelLoad> loading;
  all_or_none(runtime, [&] {
    loading.emplace(engine, *store, options);
    if (!from_archive) loading->check_ties();
  });
  loading->apply();
  runtime.channel().barrier("the end of a load");
  return loading->report();
}

}  // namespace
}  // namespace internal

WeightReport load_weights(const ShardedModel& model, const std::filesystem::path& path,
                          const WeightOptions& options, CallSite site) {
  internal::Engine& engine = *internal::ModelAccess::engine(model);
  WeightReport report;
  internal::meet_everyone(engine.runtime(),
                          absl::StrCat("load_weights('", path.string(), "') on model #",
                                       engine.context().id, options.strict() ? "" : ", not strict"),
                          site, [&] { report = internal::load(engine, path, options); });
  return report;
}

void save_archive(const torch::nn::Module& module, const ShardedModel& model,
                  const std::filesystem::path& path, CallSite site) {
  internal::Engine& engine = *internal::ModelAccess::engine(model);
  internal::meet_everyone(
      engine.runtime(),
      absl::StrCat("save_archive('", path.string(), "') on model #", engine.context().id), site,
      [&] { internal::write_archive(module, engine, path); });
}

}  // namespace lockstep
