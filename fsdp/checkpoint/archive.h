// The archives that torch::save writes for a module.
#pragma once

#include <filesystem>
#include <memory>

#include "lockstep/fsdp/checkpoint/loading/tensor_store.h"
#include "lockstep/fsdp/engine/model_state.h"

namespace lockstep::internal {

bool is_archive(const std::filesystem::path& path);

// These are collective, within recoverable(). Only rank 0 touches the file.
TensorStore open_archive(Runtime& runtime, const std::filesystem::path& path);
void write_archive(const torch::nn::Module& module, ModelState& model,
                   const std::filesystem::path& path);

}  // namespace lockstep::internal
