// How a recipe's pipeline divides a model, and what its schedule costs.
#pragma once

#include <vector>

#include "lockstep/tools/cli/plan/model_size.h"
#include "lockstep/tools/cli/plan/recipe.h"

namespace lockstep::internal::cli {

struct StageLoad {
  double blocks = 0;
  double root = 0;  // Elements.
  bool has_head = false;
  double live_micro_batches = 1;  // Whose activations it holds at once.
};

// The first stage, which no middle one exceeds, and the last. Without a pipeline, one.
std::vector<StageLoad> stage_loads(const ModelSize& model, const Recipe& recipe);

// How long a stage waits in a step, in micro-batches' worth of its own work.
double bubble_of(const Recipe& recipe);

}  // namespace lockstep::internal::cli
