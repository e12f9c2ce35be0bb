#include "lockstep/tools/transformer/families/families.h"
#include "lockstep/tools/transformer/families/relatives.h"

namespace transformer {

Architecture read_gemma3(ConfigJson& json) {
  json.require("attn_logit_softcapping", {"null"});
  LlamaConfig config = read_gemma(json, {.vocab_size = 262208,
                                         .max_position_embeddings = 131072,
                                         .rope = {.theta = 1e6},
                                         .normalises_heads = true});
  const std::int64_t pattern = json.size({"sliding_window_pattern"}).value_or(6);
  read_layer_types(json, config, [&](std::int64_t layer) { return (layer + 1) % pattern != 0; });

  // transformers 5 has both kinds of layer in rope_parameters.
  std::optional<ConfigJson> kinds = json.section("rope_parameters");
  config.rope = read_rope(json, config);
  config.sliding_rope = {.theta =
                             json.positive("rope_local_base_freq").value_or(RopeConfig().theta)};
  if (!kinds) return config;
  for (const auto& [name, rope] :
       {std::pair("full_attention", &config.rope), {"sliding_attention", &*config.sliding_rope}}) {
    if (std::optional<ConfigJson> own = kinds->section(name))
      *rope = read_rope_section(*own, rope->theta, config);
  }
  kinds->refuse_unread();
  return config;
}

}  // namespace transformer
