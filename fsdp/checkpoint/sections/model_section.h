#pragma once

#include <memory>
#include <string>

#include "lockstep/fsdp/checkpoint/sections/section.h"
#include "lockstep/fsdp/engine/model_state.h"

namespace lockstep::internal {

// The first model's tensors are stored as weights, under their own names.
Section model_section(const std::string& name, const std::shared_ptr<ModelState>& model,
                      bool is_first);

}  // namespace lockstep::internal
