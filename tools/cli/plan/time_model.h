// How long the trainer's step takes, and on what.
#pragma once

#include "lockstep/tools/cli/plan/hardware.h"
#include "lockstep/tools/cli/plan/model_size.h"
#include "lockstep/tools/cli/plan/recipe.h"

namespace lockstep::internal::cli {

// In seconds. Communication counts only as far as compute does not hide it.
struct StepTime {
  double compute = 0;
  double recomputation = 0;
  double sharding = 0;  // Gathers and reduces.
  double teams = 0;     // Tensor and context parallelism.
  double experts = 0;   // Tokens on their way to them and back.
  double pipeline = 0;  // The bubble, and the messages in it.
  double optimizer = 0;
  double offloading = 0;

  double total() const {
    return compute + recomputation + sharding + teams + experts + pipeline + optimizer + offloading;
  }
};

// Of the busiest stage.
StepTime predict_time(const ModelSize& model, const Hardware& hardware, const Recipe& recipe);

}  // namespace lockstep::internal::cli
