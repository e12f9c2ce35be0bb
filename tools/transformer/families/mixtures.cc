// Mixtral and Qwen3-MoE.
#include <algorithm>

#include "lockstep/tools/transformer/fail.h"
#include "lockstep/tools/transformer/families/families.h"
#include "lockstep/tools/transformer/families/relatives.h"

namespace transformer {
namespace {

// Each is a few tensors of a file, which could otherwise take minutes to list.
constexpr std::int64_t kMostExperts = 65536;

MixtureConfig read_mixture(ConfigJson& json, MixtureConfig mixture) {
  mixture.experts = json.size({"num_local_experts", "num_experts"}).value_or(mixture.experts);
  mixture.chosen = json.size({"num_experts_per_tok"}).value_or(mixture.chosen);
  if (mixture.experts > kMostExperts)
    fail(json.path(), ": a layer can have ", kMostExperts, " experts at most, not ",
         mixture.experts);
  if (mixture.chosen > mixture.experts)
    fail(json.path(), ": num_experts_per_tok (", mixture.chosen, ") must not exceed the ",
         mixture.experts, " experts");
  mixture.loss_weight = json.from_zero("router_aux_loss_coef").value_or(mixture.loss_weight);
  json.ignore({"output_router_logits", "experts_implementation"});
  return mixture;
}

void slide_everywhere(LlamaConfig& config, std::optional<std::int64_t> window) {
  config.sliding_window = window;
  if (window) config.slides.assign(config.num_hidden_layers, true);
}

}  // namespace

Architecture read_mixtral(ConfigJson& json) {
  require_silu(json);
  json.require("attention_bias", {"false"});
  json.require("mlp_bias", {"false"});
  json.ignore({"pretraining_tp"});
  LlamaConfig config = read_relative(json, {.max_position_embeddings = 131072,
                                            .intermediate_size = 14336,
                                            .num_key_value_heads = 8,
                                            .rms_norm_eps = 1e-5,
                                            .rope = {.theta = 1e6}});
  config.rope = read_rope(json, config);
  slide_everywhere(config, json.size({"sliding_window"}));
  config.mixture =
      read_mixture(json, {.intermediate_size = config.intermediate_size,
                          .jitter_noise = json.fraction("router_jitter_noise").value_or(0),
                          .has_mixtral_names = true,
                          .mixes = std::vector(config.num_hidden_layers, true)});
  return config;
}

Architecture read_qwen3_moe(ConfigJson& json) {
  require_silu(json);
  LlamaConfig config = read_relative(json, {.vocab_size = 151936,
                                            .max_position_embeddings = 32768,
                                            .hidden_size = 2048,
                                            .intermediate_size = 6144,
                                            .num_hidden_layers = 24,
                                            .num_key_value_heads = 4,
                                            .normalises_heads = true});
  config.rope = read_rope(json, config);
  config.qkv_bias = config.output_bias = json.flag("attention_bias").value_or(false);
  const std::optional<std::int64_t> window = read_window(json);
  if (json.flag("use_sliding_window").value_or(false)) slide_everywhere(config, window);
  json.require("qkv_bias", {"false"});
  json.require("use_qk_norm", {"true"});
  json.require("shared_expert_intermediate_size", {"0"});
  json.ignore({"max_window_layers"});  // transformers does not read it for this family.
  MixtureConfig mixture =
      read_mixture(json, {.experts = 128,
                          .chosen = 8,
                          .intermediate_size = json.size({"moe_intermediate_size"}).value_or(768),
                          .normalises_gates = json.flag("norm_topk_prob").value_or(false)});
  const std::int64_t step = json.size({"decoder_sparse_step"}).value_or(1);
  const std::vector<std::int64_t> dense = json.counts("mlp_only_layers");
  for (std::int64_t layer = 0; layer < config.num_hidden_layers; ++layer)
    mixture.mixes.push_back((layer + 1) % step == 0 && std::ranges::count(dense, layer) == 0);
  if (std::ranges::count(mixture.mixes, true) > 0) config.mixture = mixture;
  return config;
}

}  // namespace transformer
