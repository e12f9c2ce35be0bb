// A family reads its config.json into an architecture that the trainer has. To add one, write a
// file beside this, and list it in kFamilies.

#pragma once

#include <array>
#include <string_view>
#include <variant>

#include "lockstep/tools/transformer/config_json.h"
#include "lockstep/tools/transformer/gpt2_config.h"
#include "lockstep/tools/transformer/llama_config.h"

namespace transformer {

using Architecture = std::variant<Gpt2Config, LlamaConfig>;

struct Family {
  std::string_view model_type;
  std::string_view model_class;  ///< In transformers.
  Architecture (*read)(ConfigJson& json);
};

/// Throws if they are too many to build.
void check_layer_count(const ConfigJson& json, std::int64_t layers);

Architecture read_gemma2(ConfigJson& json);
Architecture read_gemma3(ConfigJson& json);
Architecture read_gpt2(ConfigJson& json);
Architecture read_llama(ConfigJson& json);
Architecture read_mistral(ConfigJson& json);
Architecture read_mixtral(ConfigJson& json);
Architecture read_qwen2(ConfigJson& json);
Architecture read_qwen3(ConfigJson& json);
Architecture read_qwen3_moe(ConfigJson& json);

/// The first is that of a file that names none.
inline constexpr auto kFamilies =
    std::to_array<Family>({{"gpt2", "GPT2LMHeadModel", read_gpt2},
                           {"gemma2", "Gemma2ForCausalLM", read_gemma2},
                           {"gemma3_text", "Gemma3ForCausalLM", read_gemma3},
                           {"llama", "LlamaForCausalLM", read_llama},
                           {"mistral", "MistralForCausalLM", read_mistral},
                           {"mixtral", "MixtralForCausalLM", read_mixtral},
                           {"qwen2", "Qwen2ForCausalLM", read_qwen2},
                           {"qwen3", "Qwen3ForCausalLM", read_qwen3},
                           {"qwen3_moe", "Qwen3MoeForCausalLM", read_qwen3_moe}});

}  // namespace transformer
