#include "lockstep/tools/transformer/families/families.h"
#include "lockstep/tools/transformer/families/relatives.h"

namespace transformer {

Architecture read_qwen3(ConfigJson& json) {
  LlamaConfig config = read_qwen(json, /*default_head_dim=*/128);
  config.qkv_bias = config.output_bias = json.flag("attention_bias").value_or(false);
  config.normalises_heads = true;
  return config;
}

}  // namespace transformer
