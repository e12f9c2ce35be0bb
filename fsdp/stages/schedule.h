// What each stage of a pipeline does, in order. It is plain data, which the simulator checks.

#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "lockstep/fsdp/pipeline_plan.h"

namespace lockstep::internal {

struct Task {
  enum class Kind : std::uint8_t {
    kForward,
    kBackward,
    kInputGradient,  // These two are a backward between them.
    kWeightGradient,
  };

  bool operator==(const Task&) const = default;
  bool sends_gradient() const { return kind == Kind::kBackward || kind == Kind::kInputGradient; }
  // Such as "F3": the first letter of its kind, and its micro-batch.
  std::string label() const;

  Kind kind;
  int leg;  // Of the whole pipeline. It is on stage leg mod stages.
  int micro_batch;
};

struct Timetable {
  int legs;
  std::vector<std::vector<Task>> stages;
};

// For any number of micro-batches. Only the interleaved schedule has more `legs` than `stages`.
Timetable make_timetable(PipelineSchedule schedule, int stages, int legs, int micro_batches);
Timetable forwards_of(Timetable timetable);

}  // namespace lockstep::internal
