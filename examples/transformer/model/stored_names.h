#pragma once

#include <optional>
#include <string>

#include "lockstep/tools/transformer/model_config.h"

namespace transformer {

/// The model's name for a tensor that some version of transformers saved, or nothing if it is one
/// that the model computes by itself.
std::optional<std::string> name_in_model(const ModelConfig& config, const std::string& stored);

}  // namespace transformer
