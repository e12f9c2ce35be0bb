#pragma once

#include <memory>

#include "lockstep/fsdp/engine/model_state.h"
#include "lockstep/fsdp/optim/update_rule.h"

namespace lockstep::internal {

// For groups with OneBitAdamOptions.
std::unique_ptr<UpdateRule> make_one_bit_adam_rule(ModelState& model);

}  // namespace lockstep::internal
