#include "lockstep/tools/cli/run/process_tree.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"

namespace lockstep::internal::cli {
namespace {

constexpr int kCannotExecute = 126;
constexpr int kNotFound = 127;

// Returns 0 for a process that is gone.
pid_t parent_of(pid_t pid) {
  // PID (NAME) STATE PARENT ..., where NAME may hold any character.
  std::string stat;
  std::getline(std::ifstream(absl::StrCat("/proc/", pid, "/stat")), stat, '\0');
  char state = 0;
  pid_t parent = 0;
  std::istringstream(stat.substr(stat.rfind(')') + 1)) >> state >> parent;
  return parent;
}

std::set<pid_t> own_children() {
  std::set<pid_t> children;
  std::error_code error;
  for (std::filesystem::directory_iterator entry("/proc", error), end; entry != end;
       entry.increment(error)) {
    pid_t pid = 0;
    if (absl::SimpleAtoi(entry->path().filename().native(), &pid) && parent_of(pid) == getpid()) {
      children.insert(pid);
    }
  }
  return children;
}

// Leads the process group, which keeps its id from being reused, and kills it when the lifeline
// closes.
[[noreturn]] void guard(Pipe lifeline) {
  sigset_t all;
  sigfillset(&all);
  sigprocmask(SIG_SETMASK, &all, nullptr);
  prctl(PR_SET_NAME, "lockstep-guard");
  lifeline.writer.close();
  if (setpgid(0, 0) == 0) {
    char byte = 0;
    while (read(lifeline.reader.get(), &byte, 1) == -1 && errno == EINTR) continue;
    kill(0, SIGKILL);
  }
  _exit(1);
}

// Runs in a new child. Returns only if that failed, with errno set.
void become(Arguments command, const EnvironmentChanges& environment, StandardStreams streams,
            pid_t group, pid_t parent) {
  if (prctl(PR_SET_PDEATHSIG, SIGKILL) == -1 || setpgid(0, group) == -1) return;
  if (getppid() != parent) _exit(1);  // It died before the two calls above could take effect.
  if (dup2(streams.in, STDIN_FILENO) == -1 || dup2(streams.out, STDOUT_FILENO) == -1 ||
      dup2(streams.err, STDERR_FILENO) == -1) {
    return;
  }
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);

  for (const auto& [name, value] : environment) {
    if ((value ? setenv(name.c_str(), value->c_str(), 1) : unsetenv(name.c_str())) == -1) return;
  }
  std::vector<char*> argv;
  for (const std::string& word : command) argv.push_back(const_cast<char*>(word.c_str()));
  argv.push_back(nullptr);
  execvp(argv[0], argv.data());
}

CommandError cannot_run(const std::string& program, int error) {
  std::string reason = std::strerror(error);
  std::error_code ignored;
  const bool exists = std::filesystem::exists(program, ignored);
  if (error == ENOENT && program.find('/') == std::string::npos) {
    reason = absl::StrCat("it is not on PATH", exists ? "; did you mean ./" + program + "?" : "");
  } else if (error == ENOENT && exists) {
    reason = "its interpreter is missing";
  } else if (error == EACCES && exists) {
    reason = "it is not an executable file";
  }
  return CommandError(absl::StrCat("cannot run '", program, "': ", reason),
                      error == ENOENT ? kNotFound : kCannotExecute);
}

}  // namespace

ProcessTree::ProcessTree() : inherited_(own_children()) {
  checked(prctl(PR_SET_CHILD_SUBREAPER, 1), "adopt orphaned processes");
  Pipe lifeline;
  group_ = checked(fork(), "start a process");
  if (group_ == 0) guard(std::move(lifeline));
  lifeline_ = std::move(lifeline.writer);
  checked(setpgid(group_, group_), "create a process group");  // The guard may not have run yet.
}

ProcessTree::~ProcessTree() {
  send(SIGKILL);
  // Each generation's death makes the next one our children.
  for (bool found = true; found;) {
    found = false;
    for (const pid_t child : own_children()) {
      if (inherited_.contains(child) || kill(child, SIGKILL) == -1) continue;
      waitpid(child, nullptr, 0);
      found = true;
    }
  }
}

pid_t ProcessTree::start(Arguments command, const EnvironmentChanges& environment,
                         StandardStreams streams) {
  Pipe failure;  // Carries errno, or closes at a successful exec.
  const pid_t parent = getpid();
  const pid_t pid = checked(fork(), "start a process");
  if (pid == 0) {
    become(command, environment, streams, group_, parent);
    const char error = static_cast<char>(errno);
    write_all(failure.writer.get(), {&error, 1});
    _exit(kCannotExecute);
  }
  running_.insert(pid);
  failure.writer.close();
  unsigned char error = 0;
  if (read(failure.reader.get(), &error, 1) == 1) throw cannot_run(command.front(), error);
  return pid;
}

void ProcessTree::send(int signal) const {
  kill(-group_, signal);
  // Wrappers such as setsid and timeout move to a group of their own.
  for (const pid_t pid : running_) {
    const pid_t group = getpgid(pid);
    if (group != group_) kill(group == pid ? -pid : pid, signal);
  }
}

std::optional<ProcessTree::Exit> ProcessTree::collect(pid_t preferred) {
  int status = 0;
  pid_t pid = running_.contains(preferred) ? waitpid(preferred, &status, WNOHANG) : 0;
  if (pid <= 0) pid = waitpid(-1, &status, WNOHANG);
  for (; pid > 0; pid = waitpid(-1, &status, WNOHANG)) {
    if (running_.erase(pid) == 1) return Exit{pid, status};
    inherited_.erase(pid);
  }
  return std::nullopt;
}

}  // namespace lockstep::internal::cli
