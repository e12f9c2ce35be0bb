#pragma once

#include <cstdint>
#include <optional>

namespace transformer {

/// How RoPE is stretched to a longer context. Frequencies are divided by `factor`: all of them, or
/// with `original_positions`, as in Llama 3, only those that turn slowly within that many.
struct RopeScaling {
  double factor = 1;
  std::optional<std::int64_t> original_positions = std::nullopt;
  double low_freq_factor = 1;
  double high_freq_factor = 4;
};

/// The fields have the names and defaults that transformers gives them.
struct LlamaConfig {
  std::int64_t vocab_size = 32000;
  std::int64_t max_position_embeddings = 2048;
  std::int64_t hidden_size = 4096;
  std::int64_t intermediate_size = 11008;
  std::int64_t num_hidden_layers = 32;
  std::int64_t num_attention_heads = 32;
  std::int64_t num_key_value_heads = 32;
  std::int64_t head_dim = 128;
  double rms_norm_eps = 1e-6;
  double rope_theta = 10000;
  RopeScaling rope_scaling{};
  double initializer_range = 0.02;
  double attention_dropout = 0;
  bool attention_bias = false;
  bool mlp_bias = false;
  bool tie_word_embeddings = false;
  /// Its embedding gets no gradient as an input.
  std::optional<std::int64_t> pad_token_id = std::nullopt;
};

}  // namespace transformer
