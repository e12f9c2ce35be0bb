#include "lockstep/tools/cli/log_file.h"

#include <fcntl.h>

#include <filesystem>
#include <system_error>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"

namespace lockstep::internal::cli {

LogFile::LogFile(const std::string& folder, const std::string& name, int attempt, int ranks) {
  std::error_code ignored;  // Opening will say what is wrong.
  std::filesystem::create_directories(folder, ignored);
  const std::string path = absl::StrCat(folder, "/", name, ".log");
  file_ =
      FileDescriptor(checked(open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666),
                             absl::StrCat("write '", path, "'")));
  write(absl::StrCat(kAttemptMark, attempt, ", ranks: ", ranks, "\n"));
}

void LogFile::write(std::string_view bytes, int source) {
  const std::string stamp =
      absl::FormatTime("%Y-%m-%dT%H:%M:%E6SZ ", absl::Now(), absl::UTCTimeZone());
  std::string text;
  if (std::exchange(source_, source) != source && std::exchange(is_within_line_, false))
    text = "\n";
  for (const char c : bytes) {
    if (!is_within_line_) text += stamp;
    text += c;
    is_within_line_ = c != '\n';
  }
  write_all(file_.get(), text);
}

}  // namespace lockstep::internal::cli
