#include "lockstep/tools/transformer/families/families.h"
#include "lockstep/tools/transformer/families/relatives.h"

namespace transformer {

Architecture read_mistral(ConfigJson& json) {
  require_silu(json);
  json.require("attention_bias", {"false"});
  json.require("mlp_bias", {"false"});
  json.ignore({"pretraining_tp"});
  LlamaConfig config = read_relative(
      json,
      {.max_position_embeddings = 131072, .intermediate_size = 14336, .num_key_value_heads = 8});
  config.rope = read_rope(json, config);
  config.sliding_window = read_window(json);
  if (config.sliding_window) config.slides.assign(config.num_hidden_layers, true);
  return config;
}

}  // namespace transformer
