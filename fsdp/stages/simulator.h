#pragma once

#include <vector>

#include "lockstep/fsdp/stages/schedule.h"

namespace lockstep::internal {

// Of one leg and one micro-batch.
struct TaskCosts {
  double forward = 1;
  double input_gradient = 1;
  double weight_gradient = 1;
  double message = 0;              // From one leg to the next.
  std::vector<double> slowness{};  // By stage, if some take so many times as long.
};

struct Simulation {
  struct Time {
    double begin;
    double end;
  };

  double span = 0;  // Until the last task ends.
  // The time that the busiest stage waits, over the time that it works.
  double bubble = 0;
  // By stage: its tasks' times, and the most forwards whose activations it holds at once.
  std::vector<std::vector<Time>> times;
  std::vector<int> most_live;
};

// Throws, naming the tasks that wait, if there is a deadlock.
Simulation simulate(const Timetable& timetable, const TaskCosts& costs = {});

}  // namespace lockstep::internal
