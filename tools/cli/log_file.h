#pragma once

#include <string>
#include <string_view>

#include "lockstep/tools/cli/posix.h"

namespace lockstep::internal::cli {

// Each attempt begins with this, and its number from 0, a comma, and "ranks: " with the job's size.
inline constexpr std::string_view kAttemptMark = "lockstep: attempt ";
// Each line begins with the time in UTC, such as "2026-01-31T23:59:59.123456Z ".
inline constexpr std::size_t kStampLength = 28;

// FOLDER/NAME.log, to which lines are appended with their time. A write that fails is dropped, and
// the first is warned of.
class LogFile {
 public:
  // Throws if the file cannot be opened.
  LogFile(const std::string& folder, const std::string& name, int attempt, int ranks);

  // If another `source` has left a line unfinished, this starts a new one.
  void write(std::string_view bytes, int source = -1);

 private:
  std::string path_;
  FileDescriptor file_;
  bool has_warned_ = false;
  bool is_within_line_ = false;
  int source_ = -1;
};

}  // namespace lockstep::internal::cli
