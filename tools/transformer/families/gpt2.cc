#include "lockstep/tools/transformer/fail.h"
#include "lockstep/tools/transformer/families/families.h"

namespace transformer {
namespace {

// What transformers assumes where a file is silent.
constexpr double kDefaultDropout = 0.1;

}  // namespace

Architecture read_gpt2(ConfigJson& json) {
  json.require("activation_function", {R"("gelu_new")", R"("gelu_pytorch_tanh")"});
  json.require("scale_attn_weights", {"true"});
  json.require("scale_attn_by_inverse_layer_idx", {"false"});
  json.require("reorder_and_upcast_attn", {"false"});
  json.require("n_special", {"0"});
  json.require("tie_word_embeddings", {"true"});
  // These shape other heads than the language model's, or are no longer read by transformers.
  json.ignore({"summary_activation", "summary_first_dropout", "summary_proj_to_labels",
               "summary_type", "summary_use_proj", "n_ctx", "predict_special_tokens"});

  Gpt2Config config;
  config.vocab_size = json.size({"vocab_size"}).value_or(config.vocab_size);
  config.n_positions =
      json.size({"n_positions", "max_position_embeddings"}).value_or(config.n_positions);
  config.n_embd = json.size({"n_embd", "hidden_size"}).value_or(config.n_embd);
  config.n_layer = json.size({"n_layer", "num_hidden_layers"}).value_or(config.n_layer);
  config.n_head = json.size({"n_head", "num_attention_heads"}).value_or(config.n_head);
  config.n_inner = json.size({"n_inner"});
  config.layer_norm_epsilon =
      json.fraction("layer_norm_epsilon").value_or(config.layer_norm_epsilon);
  config.initializer_range = json.fraction("initializer_range").value_or(config.initializer_range);
  config.embd_pdrop = json.fraction("embd_pdrop").value_or(kDefaultDropout);
  config.attn_pdrop = json.fraction("attn_pdrop").value_or(kDefaultDropout);
  config.resid_pdrop = json.fraction("resid_pdrop").value_or(kDefaultDropout);
  check_layer_count(json, config.n_layer);
  if (config.n_embd % config.n_head != 0) {
    fail(json.path(), ": n_head (", config.n_head, ") must divide n_embd (", config.n_embd, ")");
  }
  return config;
}

}  // namespace transformer
