#include "lockstep/fsdp/stages/schedule.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <algorithm>

#include "lockstep/fsdp/layout/balance.h"
#include "lockstep/fsdp/stages/simulator.h"

namespace lockstep::internal {
namespace {

using ::testing::ElementsAre;
using enum PipelineSchedule;

TEST(Schedules, WaitForMessagesAndForASlowStage) {
  const Timetable one = make_timetable(k1F1B, 4, 4, 1);
  EXPECT_DOUBLE_EQ(simulate(one, {.message = 10}).span, (4 * 3) + (6 * 10));
  EXPECT_DOUBLE_EQ(simulate(one, {.slowness = {1, 5, 1, 1}}).span, 8 * 3);
}

TEST(Schedules, HaveTheirPublishedBubbles) {
  constexpr int kStages = 16;
  constexpr int kMicroBatches = 64;
  const auto run = [](PipelineSchedule schedule, int legs_per_stage = 1) {
    return simulate(make_timetable(schedule, kStages, kStages * legs_per_stage, kMicroBatches));
  };
  constexpr double kBubble = (kStages - 1.0) / kMicroBatches;
  EXPECT_DOUBLE_EQ(run(kGPipe).bubble, kBubble);
  EXPECT_DOUBLE_EQ(run(k1F1B).bubble, kBubble);
  EXPECT_DOUBLE_EQ(run(kInterleaved, 2).bubble, kBubble / 2);
  EXPECT_DOUBLE_EQ(run(kInterleaved, 4).bubble, kBubble / 4);
  EXPECT_DOUBLE_EQ(run(kZeroBubble).bubble, kBubble / 3);
  EXPECT_EQ(std::ranges::max(run(kGPipe).most_live), kMicroBatches);
  EXPECT_EQ(std::ranges::max(run(k1F1B).most_live), kStages);
  EXPECT_EQ(std::ranges::max(run(kInterleaved, 2).most_live), (3 * kStages) - 1);
  EXPECT_EQ(std::ranges::max(run(kZeroBubble).most_live), kStages);
}

void expect_complete(PipelineSchedule schedule, int stages, int legs, int micro_batches) {
  SCOPED_TRACE(c10::str(static_cast<int>(schedule), " ", stages, " ", legs, " ", micro_batches));
  const Timetable timetable = make_timetable(schedule, stages, legs, micro_batches);
  EXPECT_NO_THROW(simulate(timetable));
  EXPECT_NO_THROW(simulate(forwards_of(timetable)));
  for (int leg = 0; leg < legs; ++leg) {
    std::vector<std::string> done(micro_batches);
    for (const Task& task : timetable.stages[leg % stages]) {
      if (task.leg == leg) done.at(task.micro_batch) += task.label().front();
    }
    EXPECT_THAT(done, ::testing::Each(schedule == kZeroBubble && leg > 0 ? "FIW" : "FB"));
  }
}

TEST(Schedules, DoEachTaskOnceForAnyNumberOfMicroBatches) {
  for (int stages = 1; stages <= 6; ++stages) {
    for (int micro_batches = 0; micro_batches <= 14; ++micro_batches) {
      for (const PipelineSchedule schedule : {kGPipe, k1F1B, kZeroBubble})
        expect_complete(schedule, stages, stages, micro_batches);
      for (const int laps : {1, 2, 3})
        expect_complete(kInterleaved, stages, stages * laps, micro_batches);
    }
  }
}

TEST(Simulator, NamesTheTasksOfADeadlock) {
  Timetable timetable = make_timetable(kGPipe, 2, 2, 2);
  std::swap(timetable.stages[0][1], timetable.stages[0][2]);
  EXPECT_THAT([&] { simulate(timetable); },
              ::testing::ThrowsMessage<c10::Error>(
                  ::testing::HasSubstr("stage 0 waits at B0 of leg 0\n  stage 1 waits at F1")));
}

TEST(Balance, MakesTheDearestRunCheapAndTheRestEven) {
  EXPECT_THAT(balance(std::vector{1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 4.0}, 2), ElementsAre(5, 2));
  EXPECT_THAT(balance(std::vector{1.0, 1.0, 1.0, 1.0, 9.0}, 3), ElementsAre(2, 2, 1));
  EXPECT_THAT(balance(std::vector{0.0, 0.0, 0.0}, 3), ElementsAre(1, 1, 1));
}

}  // namespace
}  // namespace lockstep::internal
