#include "lockstep/tools/cli/run/progress_watch.h"

#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <fstream>
#include <utility>

#include "absl/strings/str_cat.h"

namespace lockstep::internal::cli {
namespace {

// More than a log would grow by.
constexpr std::int64_t kLeastWritten = 1 << 20;

std::int64_t bytes_written_by(pid_t pid) {
  std::ifstream counters(absl::StrCat("/proc/", pid, "/io"));
  std::string name;
  for (std::int64_t value = 0; counters >> name >> value;) {
    if (name == "write_bytes:") return value;
  }
  return 0;
}

}  // namespace

ProgressWatch::ProgressWatch()
    : file_(checked(memfd_create("progress", MFD_CLOEXEC), "create a file in memory")) {}

std::string ProgressWatch::path() const {
  return absl::StrCat("/proc/", getpid(), "/fd/", file_.get());
}

bool ProgressWatch::has_seen_progress(std::span<const pid_t> ranks) {
  struct stat status{};
  fstat(file_.get(), &status);
  const absl::Time reported = absl::TimeFromTimespec(status.st_mtim);
  bool seen = std::exchange(reported_, reported) != reported;
  for (const pid_t pid : ranks) {
    const std::int64_t written = bytes_written_by(pid);
    seen |= written - std::exchange(written_[pid], written) >= kLeastWritten;
  }
  return seen;
}

}  // namespace lockstep::internal::cli
