// tools/toolchain, with a fake installer and no network.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <string>

#include "lockstep/tests/cli/shell.h"

namespace lockstep::test {
namespace {

using testing::HasSubstr;

// `toolchain` runs a copy of the script with a PATH that holds only basic tools and what a test
// puts in bin/. `fake NAME` puts an installer there, which logs its calls and then runs ./during.
constexpr const char* kSetUp = R"sh(
  mkdir -p bin tools third_party/environments
  cp "$REPO/tools/toolchain" tools/
  printf '# A comment.\n\nlibrary=1.0=cpu*\n' >third_party/environments/small.txt
  for tool in bash cut dirname flock grep mkdir readlink rm sha256sum sleep touch; do
    ln -s "$(command -v $tool)" bin/
  done
  export LOCKSTEP_CACHE=$PWD/cache
  toolchain() { PATH=$PWD/bin tools/toolchain "$@"; }
  touch calls during
  cat >installer <<'END'
#!/usr/bin/env bash
echo "${0##*/} ${*: -1}" >>calls
echo chatter
while [[ $1 != --prefix ]]; do shift; done
prefix=$2
mkdir -p "$prefix"
source ./during
touch "$prefix/library"
END
  fake() { install installer "bin/$1"; }
)sh";

ShellResult run(const std::string& script) { return run_shell(kSetUp + script); }

TEST(ToolchainTest, InstallsOnceAndPrintsOnlyThePrefix) {
  const auto result = run(R"sh(
    fake conda; fake micromamba
    first=$(toolchain small) && [[ $first == "$(toolchain small)" ]] && ls "$first"
    cat calls)sh");
  EXPECT_EQ(result.out, "library\nmicromamba library=1.0=cpu*\n") << result.err;
}

TEST(ToolchainTest, OtherPinsGetAnotherPrefixButOtherCommentsDoNot) {
  const auto result = run(R"(
    fake conda
    for line in '' '# More.' other=2; do
      echo "$line" >>third_party/environments/small.txt; toolchain small
    done | uniq | wc -l)");
  EXPECT_EQ(result.out, "2\n") << result.err;
}

TEST(ToolchainTest, AFailedOrInterruptedInstallIsRedone) {
  for (const std::string ending : {"exit 1", "kill -KILL $PPID; exit"}) {
    const auto result = run("echo 'touch $prefix/debris; " + ending + R"(' >during
      fake mamba
      toolchain small && exit
      : >during
      ls $(toolchain small))");
    EXPECT_EQ(result.out, "library\n") << ending << '\n' << result.err;
  }
}

TEST(ToolchainTest, ConcurrentCallsShareOneInstall) {
  const auto result = run(R"(
    fake conda; echo 'sleep 0.5' >during
    for _ in 1 2 3; do ls $(toolchain small) & done; wait; wc -l <calls)");
  EXPECT_EQ(result.out, "library\nlibrary\nlibrary\n1\n") << result.err;
}

TEST(ToolchainTest, DifferentEnvironmentsAreInstalledOneAtATime) {
  const auto result = run(R"(
    fake conda; echo 'echo begin >>order; sleep 0.5; echo end >>order' >during
    echo other=2 >third_party/environments/other.txt
    for name in small other; do toolchain $name >/dev/null & done; wait; cat order)");
  EXPECT_EQ(result.out, "begin\nend\nbegin\nend\n") << result.err;
}

TEST(ToolchainTest, WithOnlyPythonItInstallsThroughRattler) {
  const auto result = run(R"sh(
    cat >bin/python3 <<'END'
#!/usr/bin/env bash
echo "${*: -1}" >>calls
[[ $1 != *rattler_install.py ]] || mkdir -p "$2/library"
END
    chmod +x bin/python3
    ls "$(toolchain small)"; cat calls)sh");
  EXPECT_EQ(result.out, "library\n--version\npy-rattler>=0.15,<1\nlibrary=1.0=cpu*\n")
      << result.err;
}

TEST(ToolchainTest, SaysInOneLineWhatToInstall) {
  for (const std::string python : {"", "ln -s $(type -P false) bin/python3; "}) {
    const auto result = run(python + "toolchain small");
    EXPECT_EQ(result.exit_code, 1);
    EXPECT_THAT(result.err, HasSubstr("micromamba, mamba, conda, or python3 with pip"));
    EXPECT_EQ(std::ranges::count(result.err, '\n'), 1) << result.err;
  }
}

TEST(ToolchainTest, RefusesAnUnknownNameAndACacheWithSpaces) {
  EXPECT_THAT(run("toolchain large").err, HasSubstr("no environment named 'large'"));
  EXPECT_THAT(run("LOCKSTEP_CACHE='a b' toolchain small").err, HasSubstr("set LOCKSTEP_CACHE"));
}

}  // namespace
}  // namespace lockstep::test
