#pragma once

#include <memory>
#include <string>
#include <vector>

#include "lockstep/tools/cli/log_file.h"
#include "lockstep/tools/cli/posix.h"

namespace lockstep::internal::cli {

// The reading ends of a process's standard output and error.
struct ProcessOutput {
  std::string label;
  FileDescriptor out;
  FileDescriptor err;
  std::shared_ptr<LogFile> log;  // If set, it gets both too.
};

// Copies labelled lines to this process's standard output and error. Returns when `done` is at its
// end and nothing is left to read. What a destination no longer takes is dropped, since a closed
// log is no reason to lose a training run.
void relay_output(std::vector<ProcessOutput> processes, FileDescriptor done);

}  // namespace lockstep::internal::cli
