#include "lockstep/tools/transformer/families/families.h"
#include "lockstep/tools/transformer/families/relatives.h"

namespace transformer {

Architecture read_llama(ConfigJson& json) {
  require_silu(json);
  json.require("rope_interleaved", {"false"});
  json.require("is_llama_config", {"true"});
  json.ignore({"pretraining_tp"});  // transformers no longer reads it.
  LlamaConfig config = read_relative(json, {});
  config.rope = read_rope(json, config);
  config.qkv_bias = config.output_bias = json.flag("attention_bias").value_or(false);
  config.mlp_bias = json.flag("mlp_bias").value_or(false);
  return config;
}

}  // namespace transformer
