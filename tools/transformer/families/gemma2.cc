#include "lockstep/tools/transformer/families/families.h"
#include "lockstep/tools/transformer/families/relatives.h"

namespace transformer {

Architecture read_gemma2(ConfigJson& json) {
  json.ignore({"sliding_window_size"});  // transformers reads only sliding_window.
  LlamaConfig config = read_gemma(
      json, {.vocab_size = 256000, .max_position_embeddings = 8192, .final_logit_softcapping = 30});
  config.rope = read_rope(json, config);
  config.attn_logit_softcapping = read_cap(json, "attn_logit_softcapping", 50);
  read_layer_types(json, config, [](std::int64_t layer) { return layer % 2 == 0; });
  return config;
}

}  // namespace transformer
