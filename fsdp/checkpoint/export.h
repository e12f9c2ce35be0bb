// Folders for other programs. These are collective, over all ranks and within recoverable().

#pragma once

#include <filesystem>

#include "lockstep/fsdp/checkpoint/weights.h"
#include "lockstep/fsdp/engine/model_state.h"

namespace lockstep::internal {

void write_export(ModelState& model, const std::filesystem::path& folder,
                  const ExportOptions& options);
void write_adapter(ModelState& model, const std::filesystem::path& folder);

}  // namespace lockstep::internal
