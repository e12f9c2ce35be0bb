#pragma once

#include <torch/arg.h>

#include <cstddef>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/collectives/call_site.h"
#include "lockstep/collectives/world.h"

namespace lockstep {

class DistributedSampler;
class GradScaler;
class Optimizer;
class ShardedModel;

namespace internal {
class Coordinator;
}  // namespace internal

struct SaveOptions {
  /// With true, save() returns once each rank has copied its part to host memory, and threads write
  /// it. The checkpoint appears when they have finished.
  TORCH_ARG(bool, background) = false;
  /// Afterwards, removes all but this many of the newest checkpoints that lie beside this one and
  /// whose names differ from its own only in a final number, as step-100 does from step-200. What
  /// killed saves of those left is removed too. Weights that are not finite push out none that are.
  TORCH_ARG(std::optional<int>, keep_last);
  /// With true, a checkpoint of the same name is replaced, once the new one is whole. Files that
  /// Lockstep did not write are kept, here and above.
  TORCH_ARG(bool, replace) = false;
  /// Tensors of the first model to store with the training state, where transformers does not look.
  /// If that is all of them, it finds no model, and load_weights still does.
  TORCH_ARG(std::vector<std::string>, hidden_tensors);
  /// With false, the first model's parameters that have been frozen since it was sharded are left
  /// out. Load those before the checkpoint, which refuses others.
  TORCH_ARG(bool, frozen_weights) = true;
  /// With true, the first model's LoRA updates are stored added to their weights, and `lora_b` as
  /// zeros. The model does not change. Otherwise its adapters are in `adapter/`, for PEFT, and
  /// transformers finds no weights.
  TORCH_ARG(bool, merge_lora) = false;
};

struct LoadOptions {
  /// Names of added things to leave as they are, such as one that the checkpoint predates.
  TORCH_ARG(std::vector<std::string>, skip);
  /// With true, optimizers keep the learning rates and other options that they have now.
  TORCH_ARG(bool, keep_hyperparameters) = false;
};

/// Saves and restores a run. A checkpoint is a folder with the first model's weights as
/// transformers stores them, and all else in `training/`. It loads at any world size and under any
/// strategy. All ranks must see the same file system.
///
///     lockstep::Checkpointer checkpointer(world);
///     checkpointer.add("model", sharded);
///     checkpointer.add("optimizer", optimizer);
///     checkpointer.save("run/step-100");
///
/// The add calls do not communicate, but every rank must make the same ones before it joins. Names
/// are unique, and of letters, digits, '_' and '-'. What is added by reference must stay where it
/// is while the Checkpointer is used. Each rank's default random generators are always included.
class Checkpointer {
 public:
  /// Collective, over all ranks: none may have joined. Inside a Join, keep it until finish() has
  /// returned.
  explicit Checkpointer(const World& world, CallSite site = CallSite::current());
  Checkpointer(Checkpointer&& other) noexcept;
  Checkpointer& operator=(Checkpointer&& other) noexcept;
  Checkpointer(const Checkpointer&) = delete;
  Checkpointer& operator=(const Checkpointer&) = delete;
  /// Lets a background save finish. If that fails, so does the world; call wait() to catch it.
  ~Checkpointer();

  /// Master weights, and each rank's buffers and ignored parameters. Not gradients.
  void add(const std::string& name, const ShardedModel& model);
  /// Its state, its groups' options, and its step count, which is its place in its schedule.
  void add(const std::string& name, Optimizer& optimizer);
  /// A disabled scaler stores nothing, and a checkpoint without one leaves it as it is.
  void add(const std::string& name, GradScaler& scaler);
  /// `batches` returns how many this rank has trained in the current pass, and is called on every
  /// rank, joined or not. After a load, the next pass has what no rank has trained.
  void add(const std::string& name, const DistributedSampler& sampler,
           std::function<std::size_t()> batches);

  /// Your own state, as bytes. The first active rank's `save` is called, and every rank's `load`.
  /// These callbacks must not use the world or a sharded model. A `load` that throws refuses the
  /// checkpoint before any model, optimizer, scaler or sampler has changed.
  void add_shared(const std::string& name, std::function<std::string()> save,
                  std::function<void(const std::string&)> load);
  /// The same, for state that differs between ranks. Every rank's `save` is called, joined or not.
  /// `load` gets what each of the ranks of that time saved, by rank.
  void add_per_rank(const std::string& name, std::function<std::string()> save,
                    std::function<void(const std::vector<std::string>&)> load);
  /// A file to write beside the weights, such as config.json. It replaces an earlier one of that
  /// path, and the first active rank's is written. Throws for a path in `training/` or a name that
  /// passes for weights. load() checks it and no more.
  void add_file(const std::string& relative_path, std::string contents);

  /// Collective, and served by joined ranks. Writes a new folder, which appears whole and durable
  /// or not at all. Call it between steps. It first does what wait() does. If any rank fails, every
  /// active rank throws an Error that names the file, and the world can still be used.
  void save(const std::filesystem::path& folder, const SaveOptions& options = {},
            CallSite site = CallSite::current());
  /// Collective, and served by joined ranks. Waits for a background save, and throws if it failed.
  void wait(CallSite site = CallSite::current());

  /// Collective, over all ranks: none may have joined. Restores all that was added; the checkpoint
  /// may hold more. Pending gradients are kept. Every byte is checked first, so if this throws a
  /// DamagedFile, or an Error for a checkpoint that does not fit, it does so on all ranks and has
  /// changed nothing.
  void load(const std::filesystem::path& folder, const LoadOptions& options = {},
            CallSite site = CallSite::current());
  /// Collective, likewise. Loads the first whole checkpoint of list_checkpoints(parent), and
  /// returns its path, or nothing if there is no checkpoint. Rank 0 reports each damaged one that
  /// is passed over on standard error. If all are damaged, it throws.
  std::optional<std::filesystem::path> load_newest(const std::filesystem::path& parent,
                                                   const LoadOptions& options = {},
                                                   CallSite site = CallSite::current());

 private:
  std::unique_ptr<internal::Coordinator> coordinator_;
};

/// Whether `folder` was written by Checkpointer::save. It may be damaged. Not collective.
bool is_checkpoint(const std::filesystem::path& folder);
/// Those in `parent`, newest first, but any whose weights are not finite last. Not collective.
std::vector<std::filesystem::path> list_checkpoints(const std::filesystem::path& parent);
/// What add_shared saved under `name`, if anything, for settings that are needed before a model is
/// built. Throws a DamagedFile if that part of the checkpoint is. Not collective.
std::optional<std::string> read_shared(const std::filesystem::path& folder,
                                       const std::string& name);

}  // namespace lockstep
