#include "lockstep/tools/transformer/families/relatives.h"

#include <algorithm>
#include <string>
#include <utility>

#include "lockstep/tools/transformer/fail.h"
#include "lockstep/tools/transformer/families/families.h"

namespace transformer {

void check_layer_count(const ConfigJson& json, std::int64_t layers) {
  // Building more would fill memory a little at a time, for minutes.
  constexpr std::int64_t kMostLayers = 4096;
  if (layers > kMostLayers)
    fail(json.path(), ": a model can have ", kMostLayers, " layers at most, not ", layers);
}

LlamaConfig read_relative(ConfigJson& json, LlamaConfig config) {
  if (json.take_null("num_key_value_heads")) config.num_key_value_heads = 0;
  for (const auto& [name, size] : {std::pair("vocab_size", &config.vocab_size),
                                   {"max_position_embeddings", &config.max_position_embeddings},
                                   {"hidden_size", &config.hidden_size},
                                   {"intermediate_size", &config.intermediate_size},
                                   {"num_hidden_layers", &config.num_hidden_layers},
                                   {"num_attention_heads", &config.num_attention_heads},
                                   {"num_key_value_heads", &config.num_key_value_heads},
                                   {"head_dim", &config.head_dim}}) {
    *size = json.size({name}).value_or(*size);
  }
  check_layer_count(json, config.num_hidden_layers);
  const std::int64_t heads = config.num_attention_heads;
  if (config.num_key_value_heads == 0) config.num_key_value_heads = heads;
  if (config.head_dim == 0) config.head_dim = config.hidden_size / heads;
  if (config.hidden_size % heads != 0 || heads % config.num_key_value_heads != 0) {
    fail(json.path(), ": num_attention_heads (", heads, ") must divide hidden_size (",
         config.hidden_size, "), and num_key_value_heads (", config.num_key_value_heads,
         ") must divide it");
  }
  if (config.head_dim % 2 != 0) fail(json.path(), ": head_dim must be even, not ", config.head_dim);
  config.rms_norm_eps = json.fraction("rms_norm_eps").value_or(config.rms_norm_eps);
  config.initializer_range = json.fraction("initializer_range").value_or(config.initializer_range);
  config.attention_dropout = json.fraction("attention_dropout").value_or(0);
  config.tie_word_embeddings =
      json.flag("tie_word_embeddings").value_or(config.tie_word_embeddings);
  if (json.take_null("pad_token_id")) config.pad_token_id.reset();
  if (const auto pad = json.index("pad_token_id", config.vocab_size)) config.pad_token_id = pad;
  return config;
}

LlamaConfig read_qwen(ConfigJson& json, std::int64_t default_head_dim) {
  require_silu(json);
  LlamaConfig config = read_relative(json, {.vocab_size = 151936,
                                            .max_position_embeddings = 32768,
                                            .intermediate_size = 22016,
                                            .num_key_value_heads = 32,
                                            .head_dim = default_head_dim});
  config.rope = read_rope(json, config);
  const std::optional<std::int64_t> window = read_window(json);
  if (json.flag("use_sliding_window").value_or(false)) config.sliding_window = window;
  const std::int64_t first_sliding = json.count("max_window_layers").value_or(28);
  read_layer_types(json, config, [&](std::int64_t layer) {
    return config.sliding_window && layer >= first_sliding;
  });
  return config;
}

LlamaConfig read_gemma(ConfigJson& json, LlamaConfig defaults) {
  json.choice({"hidden_activation"}, {"gelu_pytorch_tanh", "gelu_new"});
  json.ignore({"hidden_act"});  // transformers does not read it for Gemma.
  json.require("use_bidirectional_attention", {"false", "null"});
  defaults.hidden_size = 2304;
  defaults.intermediate_size = 9216;
  defaults.num_hidden_layers = 26;
  defaults.num_attention_heads = 8;
  defaults.num_key_value_heads = 4;
  defaults.head_dim = 256;
  defaults.pad_token_id = 0;
  defaults.tie_word_embeddings = defaults.is_gemma = true;
  LlamaConfig config = read_relative(json, std::move(defaults));
  config.qkv_bias = config.output_bias = json.flag("attention_bias").value_or(false);
  config.query_pre_attn_scalar = json.positive("query_pre_attn_scalar").value_or(256);
  config.final_logit_softcapping =
      read_cap(json, "final_logit_softcapping", config.final_logit_softcapping);
  config.sliding_window = read_window(json);
  return config;
}

void require_silu(ConfigJson& json) { json.choice({"hidden_act"}, {"silu", "swish"}); }

std::optional<std::int64_t> read_window(ConfigJson& json) {
  if (json.take_null("sliding_window")) return std::nullopt;
  return json.size({"sliding_window"}).value_or(4096);
}

std::optional<double> read_cap(ConfigJson& json, std::string_view name,
                               std::optional<double> if_absent) {
  if (json.take_null(name)) return std::nullopt;
  const std::optional<double> cap = json.positive(name);
  return cap ? cap : if_absent;
}

void read_layer_types(ConfigJson& json, LlamaConfig& config,
                      const std::function<bool(std::int64_t)>& slides_by_default) {
  const auto types = json.choices("layer_types", config.num_hidden_layers,
                                  {"full_attention", "sliding_attention"});
  for (std::int64_t layer = 0; layer < config.num_hidden_layers; ++layer) {
    config.slides.push_back(types ? (*types)[layer] == "sliding_attention"
                                  : slides_by_default(layer));
  }
  if (std::ranges::count(config.slides, true) == 0) {
    config.slides.clear();
  } else if (!config.sliding_window) {
    fail(json.path(), ": some layers are of type sliding_attention, but sliding_window is off");
  }
}

}  // namespace transformer
