// What Llama's relatives have in common.

#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string_view>

#include "lockstep/tools/transformer/config_json.h"
#include "lockstep/tools/transformer/llama_config.h"

namespace transformer {

/// The sizes, and the settings that all have. `config` has the family's defaults.
LlamaConfig read_relative(ConfigJson& json, LlamaConfig config);
LlamaConfig read_qwen(ConfigJson& json, std::int64_t default_head_dim);
LlamaConfig read_gemma(ConfigJson& json, LlamaConfig defaults);

void require_silu(ConfigJson& json);
/// In these two, null turns the setting off.
std::optional<std::int64_t> read_window(ConfigJson& json);
std::optional<double> read_cap(ConfigJson& json, std::string_view name,
                               std::optional<double> if_absent);
void read_layer_types(ConfigJson& json, LlamaConfig& config,
                      const std::function<bool(std::int64_t)>& slides_by_default);

RopeConfig read_rope(ConfigJson& json, const LlamaConfig& config);
RopeConfig read_rope_section(ConfigJson& section, double default_theta, const LlamaConfig& config);

}  // namespace transformer
