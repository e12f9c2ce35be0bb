#pragma once

#include <cstdint>
#include <optional>
#include <ostream>
#include <string>
#include <string_view>
#include <vector>

#include "lockstep/examples/transformer/report/step_report.h"

namespace transformer {

/// Whether a person is watching standard output, directly or through `lockstep run`.
bool stdout_is_terminal();

/// Shows how training is going: on a terminal as one line that is redrawn, otherwise as plain lines
/// that get rarer as the run goes on. It keeps time by the steps' own durations.
class Progress {
 public:
  Progress(std::ostream& out, bool terminal, std::optional<std::int64_t> total_steps);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  /// Also says which ranks have run out of data since the step before.
  void show_step(const StepReport& report);
  /// Prints text that stays.
  void note(std::string_view text);

 private:
  struct Span {
    std::int64_t steps = 0;
    std::int64_t tokens = 0;
    double seconds = 0;
  };

  void note_newly_joined(const StepReport& report);
  bool is_line_due(std::int64_t step) const;
  std::string line(const StepReport& report) const;

  std::ostream& out_;
  bool terminal_;
  std::optional<std::int64_t> total_steps_;
  Span whole_run_;
  Span since_last_line_;
  std::vector<int> joined_ranks_;
  bool line_is_open_ = false;
};

}  // namespace transformer
