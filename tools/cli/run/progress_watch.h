#pragma once

#include <sys/types.h>

#include <cstdint>
#include <map>
#include <span>
#include <string>

#include "absl/time/time.h"
#include "lockstep/tools/cli/posix.h"

namespace lockstep::internal::cli {

// Sees whether ranks are getting on: Lockstep says so in a file, and a program that saves by its
// own means writes to storage.
class ProgressWatch {
 public:
  ProgressWatch();

  // The file, as the ranks can open it.
  std::string path() const;
  // Since the last call.
  bool has_seen_progress(std::span<const pid_t> ranks);

 private:
  FileDescriptor file_;
  absl::Time reported_;
  std::map<pid_t, std::int64_t> written_;
};

}  // namespace lockstep::internal::cli
