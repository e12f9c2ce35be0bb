#pragma once

#include <memory>

#include "lockstep/fsdp/engine/model_state.h"
#include "lockstep/fsdp/optim/update_rule.h"
#include "lockstep/fsdp/optim/wrapped_type.h"

namespace lockstep::internal {

// Runs an optimizer on whole parameters. Each has one *owner* in the world, which keeps a copy,
// receives the gradient, steps, and sends the new values to the shards. So replicas stay alike even
// if the optimizer draws random numbers.
std::unique_ptr<UpdateRule> make_owner_rule(ModelState& model, const WrappedType& type,
                                            bool per_tensor);

}  // namespace lockstep::internal
