// The folder in which PEFT keeps a LoRA adapter. Its matrices are the transposes of ours.

#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "lockstep/fsdp/lora_options.h"

namespace lockstep::internal {

inline constexpr char kAdapterFolder[] = "adapter";  // Within a checkpoint.
inline constexpr char kAdapterConfigName[] = "adapter_config.json";
inline constexpr char kAdapterWeightsName[] = "adapter_model.safetensors";

// What PEFT calls a tensor of the model, and the reverse, which leaves other names as they are.
std::string to_peft_name(std::string_view name);
std::string from_peft_name(std::string_view stored);
bool is_peft_matrix(std::string_view stored);

std::string adapter_config_text(const LoraOptions& options);
// Throws, naming the setting, if the adapter is no plain LoRA.
LoraOptions read_adapter_config(const std::filesystem::path& folder);

}  // namespace lockstep::internal
