#pragma once

#include <sys/types.h>

#include <map>
#include <optional>
#include <set>
#include <string>

#include "lockstep/tools/cli/command.h"
#include "lockstep/tools/cli/posix.h"

namespace lockstep::internal::cli {

// Changes to the inherited environment. A variable with no value is removed.
using EnvironmentChanges = std::map<std::string, std::optional<std::string>>;

struct StandardStreams {
  int in;
  int out;
  int err;
};

// Starts processes, and sees to it that none of them or their descendants outlives this object:
//  - They share one process group, so a signal reaches grandchildren too.
//  - This process adopts orphans, so the destructor finds even those that left the group.
//  - If this process is killed, the kernel kills its children and a guard process kills the group.
// Use it from the main thread, and start every process before a second thread.
class ProcessTree {
 public:
  ProcessTree();
  ProcessTree(const ProcessTree&) = delete;
  ProcessTree& operator=(const ProcessTree&) = delete;
  ~ProcessTree();

  // Searches PATH as a shell does. Throws CommandError, with a shell's exit code, if the program
  // cannot be run.
  pid_t start(Arguments command, const EnvironmentChanges& environment, StandardStreams streams);

  void send(int signal) const;

  struct Exit {
    pid_t pid;
    int status;  // As from waitpid.
  };

  // Returns a started process that has ended, if there is one, and `preferred` before any other.
  std::optional<Exit> collect(pid_t preferred);

 private:
  std::set<pid_t> inherited_;  // Children from before our exec, such as a shell's >(tee log).
  std::set<pid_t> running_;
  FileDescriptor lifeline_;  // The guard acts when this closes.
  pid_t group_;              // Also the guard's id.
};

}  // namespace lockstep::internal::cli
