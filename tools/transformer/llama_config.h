#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <vector>

namespace transformer {

/// Rotary positions, and how they are stretched to a longer context.
struct RopeConfig {
  /// Which frequencies are divided by `factor`: all, or those that turn slowly within the original
  /// positions.
  enum class Stretch : std::uint8_t { kLinear, kLlama3, kYarn };

  bool operator==(const RopeConfig&) const = default;

  double theta = 10000;
  Stretch stretch = Stretch::kLinear;
  double factor = 1;
  std::int64_t original_positions = 0;
  /// With fewer turns than the first a frequency is divided, and with more than the second it is
  /// kept.
  double slow_turns = 1;
  double fast_turns = 4;
  /// YaRN's. Whether those two bounds are rounded to whole dimensions, and the length of a
  /// rotation.
  bool truncate = true;
  double attention_factor = 1;
};

/// Layers whose MLP is a mixture of experts.
struct MixtureConfig {
  std::int64_t experts = 8;
  std::int64_t chosen = 2;  ///< For each token.
  std::int64_t intermediate_size = 0;
  /// Whether a token's gates are made to add up to 1.
  bool normalises_gates = true;
  double jitter_noise = 0;
  /// Of the load-balancing loss.
  double loss_weight = 0.001;
  bool has_mixtral_names = false;
  /// By layer, whether it is one.
  std::vector<bool> mixes{};
};

/// Llama and its relatives. The fields have the names that transformers gives them, and Llama's
/// defaults.
struct LlamaConfig {
  std::int64_t vocab_size = 32000;
  std::int64_t max_position_embeddings = 2048;
  std::int64_t hidden_size = 4096;
  std::int64_t intermediate_size = 11008;
  std::int64_t num_hidden_layers = 32;
  std::int64_t num_attention_heads = 32;
  /// In a family's defaults, 0 stands for what follows from the sizes above.
  std::int64_t num_key_value_heads = 0;
  std::int64_t head_dim = 0;
  double rms_norm_eps = 1e-6;
  RopeConfig rope{};
  double initializer_range = 0.02;
  double attention_dropout = 0;
  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;
  bool tie_word_embeddings = false;
  /// Its embedding gets no gradient as an input.
  std::optional<std::int64_t> pad_token_id = std::nullopt;

  /// By layer, whether it attends within `sliding_window`. Empty if none does.
  std::vector<bool> slides{};
  std::optional<std::int64_t> sliding_window = std::nullopt;
  /// Of the layers that slide, if it differs.
  std::optional<RopeConfig> sliding_rope = std::nullopt;
  /// Whether each head of the queries and keys has an RMS norm.
  bool normalises_heads = false;
  /// Gemma scales the embedding, gates by GELU, multiplies a norm by 1 + its weight, and has norms
  /// after attention and the MLP too.
  bool is_gemma = false;
  std::optional<double> query_pre_attn_scalar = std::nullopt;
  std::optional<double> attn_logit_softcapping = std::nullopt;
  std::optional<double> final_logit_softcapping = std::nullopt;
  std::optional<MixtureConfig> mixture = std::nullopt;

  bool layer_slides(std::int64_t layer) const { return !slides.empty() && slides[layer]; }
  bool layer_mixes(std::int64_t layer) const { return mixture && mixture->mixes[layer]; }
  std::int64_t mixing_layers() const {
    return mixture ? std::count(mixture->mixes.begin(), mixture->mixes.end(), true) : 0;
  }
  /// Of one such layer, the parameters that a token does not reach.
  std::int64_t unchosen_parameters() const {
    return mixture
               ? (mixture->experts - mixture->chosen) * 3 * hidden_size * mixture->intermediate_size
               : 0;
  }
};

}  // namespace transformer
