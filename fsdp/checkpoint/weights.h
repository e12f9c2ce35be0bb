// A model's weights alone, in other programs' formats.
#pragma once

#include <torch/arg.h>

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include <map>
#include "lockstep/collectives/call_site.h"
#include "lockstep/fsdp/sharded_model.h"

namespace lockstep {

struct WeightOptions {
  using Rename = std::function<std::optional<std::string>(const std::string&)>;
  using Transpose = std::function<bool(const std::string&)>;

  /// Maps a name in the file to the model's, or to nothing to skip that tensor. Neither callback
  /// may use the world or a sharded model.
  TORCH_ARG(Rename, rename);
  /// Given the model's name for a matrix, says whether the file holds it transposed.
  TORCH_ARG(Transpose, transpose);
  /// With true, missing and unexpected names are an error that lists them.
  TORCH_ARG(bool, strict) = true;
};

struct WeightReport {
  /// The model's parameters and buffers that kept their values. A tied one needs only one name.
  std::vector<std::string> missing;
  /// The file's tensors that the model has no place for.
  std::vector<std::string> unexpected;
};

/// Collective, over all ranks: none may have joined. Loads a safetensors file, an index of several,
/// a folder as transformers or a Checkpointer saves it, or what torch::save wrote for a module.
///
/// The ranks share the reading of safetensors between them. An archive is read whole by rank 0, and
/// like any pickle should come from a source that you trust. Floating-point dtypes are converted.
/// LoRA's adapters are not missing if the file has none.
/// If a file is damaged or does not fit, all ranks throw and the model is unchanged.
WeightReport load_weights(const ShardedModel& model, const std::filesystem::path& path,
                          const WeightOptions& options = {}, CallSite site = CallSite::current());

/// The dtype of each tensor in such safetensors files, for building a model whose frozen weights
/// stay as they are. It reads only headers. Not collective.
std::map<std::string, c10::ScalarType> stored_dtypes(const std::filesystem::path& path);

struct ExportOptions {
  using Files = std::map<std::string, std::string>;

  /// Of the floating-point parameters.
  TORCH_ARG(c10::ScalarType, dtype) = c10::ScalarType::BFloat16;
  /// Files to write beside the weights, such as config.json, by relative path. Rank 0's are
  /// written.
  TORCH_ARG(Files, files) = {};
};

/// Collective, over all ranks: none may have joined. Writes a new folder as transformers would,
/// with LoRA's updates added to their weights, and no training state. It appears whole or not at
/// all. Throws if the folder has anything in it, or if a weight is not finite in that dtype.
void export_weights(const ShardedModel& model, const std::filesystem::path& folder,
                    const ExportOptions& options = {}, CallSite site = CallSite::current());

/// Collective, likewise. Writes a new folder with the model's LoRA adapters, as PEFT would.
void save_adapter(const ShardedModel& model, const std::filesystem::path& folder,
                  CallSite site = CallSite::current());
/// The options with which to shard a model for the adapter that PEFT or Lockstep saved in `folder`.
/// Throws on a setting that is not implemented, such as DoRA. Not collective.
LoraOptions read_adapter_options(const std::filesystem::path& folder);
/// Collective, as load_weights is. Loads such an adapter, after the base model's weights.
void load_adapter(const ShardedModel& model, const std::filesystem::path& folder,
                  CallSite site = CallSite::current());

/// Collective, likewise. Writes the master weights as torch::save would write the unsharded
/// `module`, for torch::load. The file is replaced in one step and keeps its permissions, but
/// weights that are not finite replace none that are. Rank 0 holds all the weights in
/// host memory meanwhile, which a Checkpointer never does. LoRA's updates are stored added to their
/// weights.
void save_archive(const torch::nn::Module& module, const ShardedModel& model,
                  const std::filesystem::path& path, CallSite site = CallSite::current());

}  // namespace lockstep
