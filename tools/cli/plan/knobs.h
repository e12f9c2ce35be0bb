// The parts of a recipe that the planner searches, each of which is a flag of the trainer.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "lockstep/tools/cli/plan/recipe.h"

namespace lockstep::internal::cli {

// In the order in which they are searched, and printed.
enum Knob : std::uint8_t {
  kStages,
  kContext,
  kTensor,
  kStrategy,
  kReplicas,
  kExpertRanks,
  kSchedule,
  kRecompute,
  kOffload,
  kBatchSize,
  kKnobCount
};

// What the user has settled. The rest is searched.
using Given = std::array<std::optional<int>, kKnobCount>;

std::string_view flag_of(Knob knob);
// By value. Empty for a number.
std::vector<std::string> names_of(Knob knob);
// Such as "--strategy=ddp".
std::string setting(Knob knob, int value);

int value_of(const Recipe& recipe, Knob knob);
void set(Recipe& recipe, Knob knob, int value);

}  // namespace lockstep::internal::cli
