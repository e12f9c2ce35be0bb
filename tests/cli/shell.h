#pragma once

#include <string>

namespace lockstep::test {

struct ShellResult {
  int exit_code;
  std::string out;
  std::string err;
};

// Runs a bash script in an empty folder, and fails the test if it takes a minute. The script has:
//   $REPO            the test's data files, with the `lockstep` command on PATH
//   await COMMAND    which repeats the command until it succeeds
//   gone FILE...     which succeeds if no process whose id is in one of the files is running
ShellResult run_shell(const std::string& script);

}  // namespace lockstep::test
