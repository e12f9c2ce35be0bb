#include "lockstep/tools/transformer/families/families.h"
#include "lockstep/tools/transformer/families/relatives.h"

namespace transformer {

Architecture read_qwen2(ConfigJson& json) {
  json.require("use_mrope", {"false"});
  json.require("attention_bias", {"true"});
  LlamaConfig config = read_qwen(json, /*default_head_dim=*/0);
  config.qkv_bias = true;
  return config;
}

}  // namespace transformer
