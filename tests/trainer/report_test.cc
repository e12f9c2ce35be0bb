#include <cstdint>
#include <optional>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "lockstep/examples/transformer/report/printable.h"
#include "lockstep/examples/transformer/report/progress.h"

namespace transformer {
namespace {

using testing::HasSubstr;

StepReport report(std::int64_t step, double seconds, std::vector<int> joined_ranks = {}) {
  return {.step = step,
          .loss = 2.5,
          .tokens = 100,
          .active_ranks = 3 - static_cast<int>(joined_ranks.size()),
          .joined_ranks = std::move(joined_ranks),
          .seconds = seconds,
          .peak_memory_bytes = 300 << 20};
}

TEST(Progress, PrintsTheFirstStepTheLastAndSomeBetween) {
  std::ostringstream out;
  Progress progress(out, /*terminal=*/false, /*total_steps=*/7);
  for (int step = 1; step <= 7; ++step) progress.show_step(report(step, 0.5));
  EXPECT_EQ(out.str(),
            "step 1/7  loss 2.500  200 tokens/s  3/3 ranks  300 MiB  3s left\n"
            "step 5/7  loss 2.500  200 tokens/s  3/3 ranks  300 MiB  1s left\n"
            "step 7/7  loss 2.500  200 tokens/s  3/3 ranks  300 MiB  0s left\n");
}

TEST(Progress, RedrawsOneLineOnATerminalAndLeavesNotes) {
  std::ostringstream out;
  {
    Progress progress(out, /*terminal=*/true, /*total_steps=*/std::nullopt);
    progress.show_step(report(1, 1));
    progress.note("hello");
    progress.show_step(report(2, 2));
  }
  EXPECT_EQ(out.str(),
            "\r\x1b[?7lstep 1  loss 2.500  100 tokens/s  3/3 ranks  300 MiB\x1b[K\x1b[?7h"
            "\r\x1b[Khello\n"
            "\r\x1b[?7lstep 2  loss 2.500  50 tokens/s  3/3 ranks  300 MiB\x1b[K\x1b[?7h\n");
}

TEST(Progress, ShowsLongTimesInHours) {
  std::ostringstream out;
  Progress(out, /*terminal=*/false, /*total_steps=*/126).show_step(report(1, 60));
  EXPECT_THAT(out.str(), HasSubstr("2h05m left"));
}

TEST(Progress, SaysOncePerEpochThatARankRanOut) {
  std::ostringstream out;
  Progress progress(out, /*terminal=*/false, /*total_steps=*/std::nullopt);
  progress.show_step(report(1, 0.01));
  out.str("");
  progress.show_step(report(2, 0.01, {1}));
  progress.show_step(report(3, 0.01, {1}));
  progress.show_step(report(4, 0.01));
  progress.show_step(report(5, 0.01, {0, 1}));
  EXPECT_EQ(out.str(),
            "rank 1 ran out of data before step 2 and keeps serving its shards\n"
            "ranks 0, 1 ran out of data before step 5 and keep serving their shards\n");
}

TEST(Printable, KeepsTextAndReplacesTheRest) {
  EXPECT_EQ(printable("é \"x\"\n\t"), "é \"x\"\n\t");
  EXPECT_EQ(printable(std::string("\x1b[2J\r\0\xff", 7)), "?[2J??\uFFFD");
}

}  // namespace
}  // namespace transformer
