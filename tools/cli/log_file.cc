#include "lockstep/tools/cli/log_file.h"

#include <fcntl.h>

#include <filesystem>
#include <system_error>
#include <utility>

#include <unistd.h>
#include <cerrno>
#include <cstring>
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"

namespace lockstep::internal::cli {

LogFile::LogFile(const std::string& folder, const std::string& name, int attempt, int ranks)
    : path_(absl::StrCat(folder, "/", name, ".log")) {
  std::error_code ignored;  // Opening will say what is wrong.
  std::filesystem::create_directories(folder, ignored);

  file_ =
      FileDescriptor(checked(open(path_.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666),
                             absl::StrCat("write '", path_, "'")));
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
  if (write_all(file_.get(), text) || std::exchange(has_warned_, true)) return;
  const std::string cause = std::strerror(errno);
  write_all(STDERR_FILENO, absl::StrCat("lockstep: warning: cannot write '", path_, "': ", cause,
                                        ". The job goes on, but that log will lack lines\n"));
}

}  // namespace lockstep::internal::cli
