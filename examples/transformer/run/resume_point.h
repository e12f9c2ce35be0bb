#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "lockstep/collectives/world.h"
#include "lockstep/examples/transformer/inputs.h"
#include "lockstep/examples/transformer/run/run_record.h"

namespace transformer {

/// What --resume leads to.
struct ResumePoint {
  /// The first that is whole will be loaded.
  std::vector<std::filesystem::path> checkpoints;
  /// The first whose record and config.json can be read.
  std::filesystem::path newest;
  RunRecord record;

  /// For the flags that the command line leaves out. The model is the checkpoint's own, if it has
  /// all of it.
  RunFlags flags() const;
  /// Whether `folder` is one of the run's checkpoints.
  bool includes(const std::filesystem::path& folder) const;
};

/// Collective. Nothing if there is no --resume, or if it names an --output with no checkpoint yet.
std::optional<ResumePoint> find_resume_point(const lockstep::World& world,
                                             const std::filesystem::path& resume,
                                             const std::filesystem::path& output);

/// Whether they name one folder, which need not exist.
bool is_same_place(const std::filesystem::path& a, const std::filesystem::path& b);

/// Where the weights that the run began with are, or nothing.
std::string base_folder_of(const ModelConfig& config, const std::optional<ResumePoint>& point);

bool has_same_data(const RunRecord& record, const Loader& training);

/// Throws unless the run that `record` describes can go on with these inputs.
void check_can_resume(const ResumePoint& point, const RunRecord& record,
                      const TrainOptions& options, const Inputs& inputs);

}  // namespace transformer
