#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <string>
#include <string_view>

#include "lockstep/examples/transformer/report/step_report.h"

namespace transformer {

/// Writes scalars to a new TensorBoard event file, each step flushed at once. Every call throws if
/// the file cannot be written.
class EventFile {
 public:
  /// Makes the folder if need be.
  explicit EventFile(const std::filesystem::path& folder);

  /// Has TensorBoard drop what earlier runs logged after `step`.
  void resume_after(std::int64_t step);
  void write_step(const StepReport& report);
  void write_evaluation(std::int64_t step, double val_loss);

 private:
  void write_event(std::int64_t step, std::string_view content);

  std::filesystem::path path_;
  std::ofstream stream_;
};

}  // namespace transformer
