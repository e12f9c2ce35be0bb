#pragma once

#include <cstdint>
#include <optional>

namespace transformer {

/// The fields have the names that transformers gives them. The defaults are GPT-2 124M, without
/// its dropout.
struct Gpt2Config {
  std::int64_t vocab_size = 50257;
  std::int64_t n_positions = 1024;
  std::int64_t n_embd = 768;
  std::int64_t n_layer = 12;
  std::int64_t n_head = 12;
  /// The width of the MLP. By default, 4 * n_embd.
  std::optional<std::int64_t> n_inner = std::nullopt;
  double layer_norm_epsilon = 1e-5;
  double initializer_range = 0.02;
  double embd_pdrop = 0;
  double attn_pdrop = 0;
  double resid_pdrop = 0;
};

}  // namespace transformer
