#pragma once

#include <memory>

#include "lockstep/fsdp/engine/model_state.h"
#include "lockstep/fsdp/optim/update_rule.h"
#include "lockstep/fsdp/optim/wrapped_type.h"

namespace lockstep::internal {

// Runs an elementwise optimizer on each rank's own slice of each parameter.
std::unique_ptr<UpdateRule> make_slice_rule(ModelState& model, const WrappedType& type);

}  // namespace lockstep::internal
