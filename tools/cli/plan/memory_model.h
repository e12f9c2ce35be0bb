// What the trainer needs of one rank's memory at its peak.
#pragma once

#include "lockstep/tools/cli/plan/hardware.h"
#include "lockstep/tools/cli/plan/model_size.h"
#include "lockstep/tools/cli/plan/recipe.h"

namespace lockstep::internal::cli {

// In bytes.
struct Memory {
  double runtime = 0;
  double parameters = 0;
  double gradients = 0;
  double optimizer = 0;
  double gathered = 0;
  double in_flight = 0;  // Whole gradients, on their way to being reduced.
  double activations = 0;
  double logits = 0;
  double staging = 0;
  double offloaded = 0;  // On the host or the disk, and so not in the total.

  double total() const {
    return runtime + parameters + gradients + optimizer + gathered + in_flight + activations +
           logits + staging;
  }
};

// Of the stage that needs most.
Memory predict_memory(const ModelSize& model, const Hardware& hardware, const Recipe& recipe);

}  // namespace lockstep::internal::cli
