#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>

#include "lockstep/collectives/world.h"
#include "lockstep/examples/transformer/run/resume_point.h"

namespace transformer {

/// The folder for a run's checkpoints, which no other run can have meanwhile.
class OutputFolder {
 public:
  /// Collective. With no name, it takes a new one. Makes it if need be, and if it is still empty in
  /// the end, removes it again. Throws if it cannot be written, if a rank does not see it, or if it
  /// is another run's.
  OutputFolder(const lockstep::World& world, const std::filesystem::path& named,
               const std::optional<ResumePoint>& resumed);
  OutputFolder(OutputFolder&& other) noexcept;
  ~OutputFolder();

  const std::filesystem::path& path() const { return path_; }

  /// These are of the checkpoints that were there at the start.
  /// Whether any is of a later step.
  bool has_later_than(std::int64_t step) const { return latest_step_ > step; }
  /// "final", or "final-N" if that would replace a later step.
  std::filesystem::path final_for(std::int64_t step) const;
  bool has_merged(std::int64_t step) const { return final_is_merged_ && final_step_ == step; }

 private:
  class Claim;

  std::unique_ptr<Claim> claim_;  // On rank 0.
  std::filesystem::path path_;
  std::int64_t latest_step_ = 0;
  std::int64_t final_step_ = 0;
  bool final_is_merged_ = false;
};

}  // namespace transformer
