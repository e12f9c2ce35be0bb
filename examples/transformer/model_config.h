#pragma once

#include <string>

#include "lockstep/examples/transformer/gpt2_config.h"

namespace transformer {

/// Returns the preset of that name, or reads a Hugging Face config.json at that path. Settings that
/// the file leaves out take transformers' defaults. Throws on any that the model does not
/// implement.
Gpt2Config find_model_config(const std::string& name);

}  // namespace transformer
