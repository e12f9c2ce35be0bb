#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>

#include <map>
#include "lockstep/examples/transformer/inputs.h"
#include "lockstep/examples/transformer/language_model.h"
#include "lockstep/examples/transformer/options.h"
#include "lockstep/examples/transformer/run/output_folder.h"
#include "lockstep/examples/transformer/run/resume_point.h"
#include "lockstep/examples/transformer/run/run_record.h"
#include "lockstep/fsdp/checkpoint/checkpointer.h"

namespace transformer {

/// A run's checkpoints. Every call is collective.
class Checkpoints {
 public:
  /// What is given by reference must outlive this. `position` is called for each save. Without an
  /// `output`, nothing may be saved.
  Checkpoints(const TrainOptions& options, const Inputs& inputs,
              const std::optional<OutputFolder>& output, LanguageModel& model,
              lockstep::Optimizer& optimizer, lockstep::GradScaler& scaler,
              std::function<RunPosition()> position);
  Checkpoints(const Checkpoints&) = delete;
  Checkpoints& operator=(const Checkpoints&) = delete;
  ~Checkpoints() = default;

  struct Resumed {
    std::filesystem::path folder;
    RunRecord record;
  };
  /// The optimizer keeps the flags' settings, unless the checkpoint has no flags.
  const Resumed& resume(const ResumePoint& point);

  /// These return where they saved.
  std::filesystem::path save_step();
  std::filesystem::path autosave();
  std::filesystem::path save_final();
  /// With the adapters folded in, once the state before that is safe.
  std::filesystem::path save_merged(bool has_trained);
  void export_model();
  /// Returns once all that was saved is on disk.
  void wait() { checkpointer_.wait(); }

 private:
  RunRecord record() const;
  void add_tokenizer_files(const std::filesystem::path& folder);
  std::filesystem::path save_in_series(const std::string& series, std::optional<int> keep_last);
  // Reports a failure, and returns false.
  bool finish_background_save();
  std::filesystem::path save(const std::filesystem::path& folder, lockstep::SaveOptions options);

  const TrainOptions& options_;
  const Inputs& inputs_;
  const std::optional<OutputFolder>& output_;
  LanguageModel& model_;
  std::function<RunPosition()> position_;
  lockstep::Checkpointer checkpointer_;
  std::string base_folder_;
  std::map<std::string, std::string> tokenizer_files_;
  RunRecord loaded_;
  std::optional<Resumed> resumed_;
  bool is_merged_ = false;
};

}  // namespace transformer
