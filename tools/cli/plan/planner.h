#pragma once

#include <array>
#include <map>
#include <optional>
#include <string_view>
#include <vector>

#include "lockstep/tools/cli/plan/knobs.h"
#include "lockstep/tools/cli/plan/memory_model.h"
#include "lockstep/tools/cli/plan/time_model.h"

namespace lockstep::internal::cli {

struct Question {
  ModelSize model;
  Hardware hardware;
  Work work;
  Given given;
};

struct Plan {
  Recipe recipe;
  Memory memory;
  StepTime time;
  std::vector<std::string_view> broken_rules;
  bool fits = false;

  // One that fits is better, then one that breaks fewer rules, and then the quicker. Of those that
  // do not fit, the smaller.
  bool is_better_than(const Plan& other) const;
};

struct Answer {
  // The best plan of each layout, best first, and at most three. If the first does not fit, none
  // does. Empty if none can run.
  std::vector<Plan> best;
  std::string_view obstacle;  // If none can run, why.
  // By knob and value, the best plan that has that value.
  std::array<std::map<int, Plan>, kKnobCount> rivals;

  bool fits() const { return !best.empty() && best.front().fits; }
};

Answer search(const Question& question);

}  // namespace lockstep::internal::cli
