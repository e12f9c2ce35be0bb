// Moves one model's master values towards another's, as for a moving average.

#pragma once

#include "lockstep/fsdp/engine/model_state.h"

namespace lockstep::internal {

// Throws unless blend() can go ahead.
void check_blend(const ModelState& model, const ModelState& end);
// For the body of a meeting. model += weight * (end - model), parameter by parameter.
void blend(ModelState& model, const ModelState& end, double weight);

}  // namespace lockstep::internal
