#pragma once

#include <memory>

#include "lockstep/fsdp/engine/model_state.h"
#include "lockstep/fsdp/optim/update_rule.h"

namespace lockstep::internal {

// For groups with AdamWOptions.
std::unique_ptr<UpdateRule> make_adamw_rule(ModelState& model);

}  // namespace lockstep::internal
