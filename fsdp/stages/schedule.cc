#include "lockstep/fsdp/stages/schedule.h"

#include <algorithm>
#include <string_view>

#include "absl/strings/str_cat.h"

namespace lockstep::internal {
namespace {

using Kind = Task::Kind;

// ZB-H1, of Qi and others, "Zero Bubble Pipeline Parallelism": stage s computes each weight
// gradient s backwards late. It then holds as many micro-batches as the first stage does under
// 1F1B.
std::vector<Task> with_late_weights(const std::vector<Task>& tasks, int stage, int micro_batches) {
  std::vector<Task> split;
  int done = 0;
  for (const Task& task : tasks) {
    split.push_back(task);
    if (task.kind != Kind::kBackward) continue;
    split.back().kind = Kind::kInputGradient;
    if (task.micro_batch >= stage) split.push_back({Kind::kWeightGradient, stage, done++});
  }
  while (done < micro_batches) split.push_back({Kind::kWeightGradient, stage, done++});
  return split;
}

}  // namespace

std::string Task::label() const {
  return absl::StrCat(std::string_view("FBIW").substr(static_cast<std::size_t>(kind), 1),
                      micro_batch);
}

Timetable make_timetable(PipelineSchedule schedule, int stages, int legs, int micro_batches) {
  // Micro-batches go round in groups of one for each stage. Leaving tasks out makes no deadlock, so
  // the last group is filled up, and then emptied again.
  const int count = (micro_batches + stages - 1) / stages * legs;
  const auto task = [&](Kind kind, int stage, int i) {
    const int lap = i % legs / stages;
    return Task{kind, stage + (kind == Kind::kForward ? lap * stages : legs - ((lap + 1) * stages)),
                (i / legs * stages) + (i % stages)};
  };
  Timetable timetable{legs, {}};
  for (int stage = 0; stage < stages; ++stage) {
    const int later = stages - 1 - stage;
    int ahead = legs > stages ? (2 * later) + legs - stages : later;
    if (schedule == PipelineSchedule::kGPipe) ahead = count;
    std::vector<Task>& tasks = timetable.stages.emplace_back();
    for (int i = 0; i < count + ahead; ++i) {
      if (i < count) tasks.push_back(task(Kind::kForward, stage, i));
      if (i >= ahead) tasks.push_back(task(Kind::kBackward, stage, i - ahead));
    }
    std::erase_if(tasks, [&](const Task& each) { return each.micro_batch >= micro_batches; });
    // Nobody waits for the first stage's gradients.
    if (schedule == PipelineSchedule::kZeroBubble && stage > 0)
      tasks = with_late_weights(tasks, stage, micro_batches);
  }
  return timetable;
}

Timetable forwards_of(Timetable timetable) {
  for (std::vector<Task>& tasks : timetable.stages)
    std::erase_if(tasks, [](const Task& task) { return task.kind != Kind::kForward; });
  return timetable;
}

}  // namespace lockstep::internal
