#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>

#include "lockstep/examples/transformer/inputs.h"
#include "lockstep/examples/transformer/language_model.h"
#include "lockstep/examples/transformer/options.h"
#include "lockstep/fsdp/checkpoint/checkpointer.h"

namespace transformer {

/// How far a run has come.
struct RunPosition {
  std::int64_t step = 0;
  DataPosition data{};
};

/// Throws if --output cannot be written or holds another run, or if --resume names nothing. It is
/// quick, so call it on one rank before building the model.
void check_folders(const CheckpointOptions& options);

/// A run's checkpoints: what --output and --resume mean. Every call is collective.
class Checkpoints {
 public:
  /// `position` is called for each save.
  Checkpoints(CheckpointOptions options, const Inputs& inputs, LanguageModel& model,
              lockstep::Optimizer& optimizer, lockstep::GradScaler& scaler,
              std::function<RunPosition()> position);
  Checkpoints(const Checkpoints&) = delete;
  Checkpoints& operator=(const Checkpoints&) = delete;
  ~Checkpoints() = default;

  struct Resumed {
    std::filesystem::path folder;
    RunPosition position;
  };
  /// Loads what --resume names, if there is anything. The optimizer keeps the flags' settings.
  std::optional<Resumed> resume();

  /// These return where they saved.
  std::filesystem::path save_step(std::int64_t step);
  std::filesystem::path save_final(std::int64_t step);
  /// Returns once all that was saved is on disk.
  void wait() { checkpointer_.wait(); }

 private:
  // Reports a failure, and returns false.
  bool finish_background_save();
  std::filesystem::path save(const std::string& name, lockstep::SaveOptions options);

  CheckpointOptions options_;
  LanguageModel& model_;
  lockstep::Checkpointer checkpointer_;
  RunPosition loaded_;
  std::optional<std::int64_t> saved_step_;
};

}  // namespace transformer
