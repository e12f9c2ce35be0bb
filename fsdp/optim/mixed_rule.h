#pragma once

#include <memory>

#include "lockstep/fsdp/engine/model_state.h"
#include "lockstep/fsdp/optim/update_rule.h"

namespace lockstep::internal {

// Gives each group to the rule that its options' type stands for.
std::unique_ptr<UpdateRule> make_mixed_rule(ModelState& model);

}  // namespace lockstep::internal
