#include "lockstep/tests/cli/shell.h"

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iterator>

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;

constexpr int kTimedOut = 124;
constexpr const char* kPrelude = R"(
  export REPO=$PWD PATH=$PWD/tools/cli:$PATH
  await() { until "$@" 2>/dev/null; do ((SECONDS < 90)) || exit 99; sleep 0.01; done; }
  gone() {
    local pids pid
    pids=$(cat "$@") || return
    for pid in $pids; do ! grep -qs '^State:.[^Z]' "/proc/$pid/status" || return; done
  }
  export -f await gone
  cd "$1" && mkdir work && cd work && exec </dev/null >../out 2>../err
)";

std::string contents(const fs::path& path) {
  std::ifstream file(path);
  return {std::istreambuf_iterator<char>(file), {}};
}

}  // namespace

ShellResult run_shell(const std::string& script) {
  std::string folder = fs::path(testing::TempDir()) / "shell-XXXXXX";
  EXPECT_NE(mkdtemp(folder.data()), nullptr);
  const std::string text = kPrelude + script;
  const pid_t pid = fork();
  if (pid == 0) {
    execlp("timeout", "timeout", "--kill-after=5", "60", "bash", "-c", text.c_str(), "bash",
           folder.c_str(), nullptr);
    _exit(1);
  }
  int status = 0;
  EXPECT_EQ(waitpid(pid, &status, 0), pid);
  EXPECT_TRUE(WIFEXITED(status) && WEXITSTATUS(status) != kTimedOut) << "timed out:" << script;
  return {WEXITSTATUS(status), contents(folder + "/out"), contents(folder + "/err")};
}

}  // namespace lockstep::test
