#pragma once

#include <string>

#include "lockstep/fsdp/layout/model_context.h"

namespace lockstep::internal {

// A row per flat, and a total. Runs of rows that differ only in name are shown once.
std::string summarize(const ModelContext& context);

}  // namespace lockstep::internal
