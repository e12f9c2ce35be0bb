#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "lockstep/tests/cli/shell.h"

namespace lockstep::test {
namespace {

using ::testing::ContainsRegex;
using ::testing::HasSubstr;

TEST(IoBench, PrintsTheBestOptionsAndLeavesNothing) {
  const auto result = run_shell("lockstep io-bench 'a disk' --size_mib=2 && rmdir 'a disk'");
  EXPECT_EQ(result.exit_code, 0) << result.err;
  EXPECT_THAT(result.out, ContainsRegex("--io_block_kib=[0-9]+ --io_queue_depth=[0-9]+"));
}

TEST(IoBench, NamesWhatIsWrong) {
  EXPECT_THAT(run_shell("lockstep io-bench").err, HasSubstr("there is no folder"));
  EXPECT_THAT(run_shell("touch a; lockstep io-bench a").err,
              HasSubstr("cannot make the folder 'a'"));
  EXPECT_THAT(run_shell("lockstep io-bench . --size_mib=100000000").err,
              ContainsRegex("No space left on device. .*needs 104857600000000 bytes"));
}

}  // namespace
}  // namespace lockstep::test
