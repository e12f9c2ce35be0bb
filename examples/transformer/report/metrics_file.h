#pragma once

#include <cstdint>
#include <fstream>
#include <string>

#include "lockstep/examples/transformer/report/step_report.h"

namespace transformer {

/// Appends JSON lines to a file, each flushed at once. A number that is not finite becomes null.
/// Every call throws if the file cannot be written.
class MetricsFile {
 public:
  explicit MetricsFile(std::string path);

  void write_step(const StepReport& report);
  void write_evaluation(std::int64_t step, double val_loss);

 private:
  void write_line(const std::string& line);
  void check_stream() const;

  std::string path_;
  std::ofstream stream_;
};

}  // namespace transformer
