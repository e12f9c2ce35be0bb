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
#include "lockstep/examples/transformer/report/utilisation.h"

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
          .exposed_seconds = seconds / 10,
          .peak_memory_bytes = 300 << 20};
}

TEST(Progress, PrintsTheFirstStepTheLastAndSomeBetween) {
  std::ostringstream out;
  Progress progress(out, /*terminal=*/false, /*total_steps=*/7);
  for (int step = 1; step <= 7; ++step) progress.show_step(report(step, 0.5));
  EXPECT_EQ(out.str(),
            "step 1/7  loss 2.500  200 tokens/s  3/3 ranks  300 MiB  10% waiting  3s left\n"
            "step 5/7  loss 2.500  200 tokens/s  3/3 ranks  300 MiB  10% waiting  1s left\n"
            "step 7/7  loss 2.500  200 tokens/s  3/3 ranks  300 MiB  10% waiting  0s left\n");
}

TEST(Progress, RedrawsOneLineOnATerminalAndLeavesNotes) {
  std::ostringstream out;
  {
    Progress progress(out, /*terminal=*/true, /*total_steps=*/std::nullopt);
    progress.show_step(report(1, 1));
    progress.note("hello");
    progress.show_step(report(2, 2));
  }
  EXPECT_EQ(
      out.str(),
      "\r\x1b[?7lstep 1  loss 2.500  100 tokens/s  3/3 ranks  300 MiB  10% waiting\x1b[K\x1b[?7h"
      "\r\x1b[Khello\n"
      "\r\x1b[?7lstep 2  loss 2.500  50 tokens/s  3/3 ranks  300 MiB  10% waiting\x1b[K\x1b[?7h\n");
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

TEST(Utilisation, KnowsGpusByTheirWholeNames) {
  EXPECT_EQ(peak_flops("NVIDIA A100-SXM4-80GB"), 312e12);
  EXPECT_EQ(peak_flops("NVIDIA H100 80GB HBM3"), 989e12);
  EXPECT_EQ(peak_flops("NVIDIA H100 PCIe"), 756e12);
  EXPECT_EQ(peak_flops("NVIDIA L4"), 121e12);
  for (const char* name :
       {"CPU", "NVIDIA L40", "NVIDIA A10G", "NVIDIA A100-SXM4-40GB MIG 1g.5gb"}) {
    EXPECT_EQ(peak_flops(name), std::nullopt) << name;
  }
}

// PaLM's paper: 238.3K tokens a second on 6,144 chips of 275 TFLOP/s, with 48 heads of 256.
TEST(Utilisation, GivesPalmsPublishedFigure) {
  const double flops = flops_per_token(540'350'000'000, 118, std::int64_t{48} * 256, 2048);
  StepReport step = report(1, 1);
  step.utilisation = 238.3e3 * flops / (6144 * 275e12);
  EXPECT_NEAR(*step.utilisation, 0.462, 0.001);
  std::ostringstream out;
  Progress(out, /*terminal=*/false, /*total_steps=*/1).show_step(step);
  EXPECT_THAT(out.str(), HasSubstr("46% MFU"));
}

TEST(Printable, KeepsTextAndReplacesTheRest) {
  EXPECT_EQ(printable("é \"x\"\n\t"), "é \"x\"\n\t");
  EXPECT_EQ(printable(std::string("\x1b[2J\r\0\xff", 7)), "?[2J??\uFFFD");
}

}  // namespace
}  // namespace transformer
