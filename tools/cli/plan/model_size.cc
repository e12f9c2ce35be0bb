#include "lockstep/tools/cli/plan/model_size.h"

#include <algorithm>
#include <variant>

namespace lockstep::internal::cli {
namespace {

double real(std::int64_t value) { return static_cast<double>(value); }

void measure(const transformer::Gpt2Config& config, double rank, ModelSize& size) {
  const double d = size.width;
  size.mlp_width = config.n_inner.value_or(4 * config.n_embd);
  const double inner = real(size.mlp_width);
  size.heads = size.key_value_heads = config.n_head;
  size.queries = size.keys = d;
  size.root = (size.vocabulary + real(config.n_positions) + 2) * d;
  size.block = (4 * d * d) + (2 * d * inner) + (9 * d) + inner;
  size.trainable_block = rank * ((8 * d) + (2 * inner));
  // Two norms' inputs, queries, keys, values, attention's output, and both sides of GELU.
  size.saved_within = (6 * d) + (2 * inner) + (config.resid_pdrop > 0 ? 2 * d : 0);
  size.widest = inner;
  size.dropping_heads = config.attn_pdrop > 0 ? real(config.n_head) : 0;
}

void measure(const transformer::LlamaConfig& config, double rank, ModelSize& size) {
  const double d = size.width;
  const double mixing = real(config.mixing_layers()) / size.layers;
  const double inner = (1 - mixing) * real(config.intermediate_size);
  size.heads = config.num_attention_heads;
  size.key_value_heads = config.num_key_value_heads;
  size.mlp_width = mixing < 1 ? config.intermediate_size : 0;
  size.queries = real(size.heads * config.head_dim);
  size.keys = real(size.key_value_heads * config.head_dim);
  const double attended = size.queries + size.keys;
  size.window = real(config.sliding_window.value_or(0));
  size.sliding_share = real(std::ranges::count(config.slides, true)) / size.layers;
  size.root = ((config.tie_word_embeddings ? 1 : 2) * size.vocabulary * d) + d;
  size.block = (2 * d * attended) + (3 * d * inner) + ((config.is_gemma ? 4 : 2) * d) +
               (config.normalises_heads ? 2 * real(config.head_dim) : 0) +
               (config.qkv_bias ? size.queries + (2 * size.keys) : 0) +
               (config.output_bias ? d : 0) + (config.mlp_bias ? (2 * inner) + d : 0);
  size.trainable_block = rank * (((7 - (3 * mixing)) * d) + (2 * attended) + (3 * inner));
  size.saved_within = ((config.is_gemma ? 4 : 2) * d) +
                      ((config.normalises_heads ? 3 : 2) * attended) + (3 * inner);
  size.widest = inner;
  if (config.mixture) {
    const double own = real(config.mixture->intermediate_size);
    size.expert_count = config.mixture->experts;
    size.chosen_experts = real(config.mixture->chosen);
    size.block += mixing * real(size.expert_count) * d;
    size.experts = mixing * real(size.expert_count) * 3 * d * own;
    size.saved_within += mixing * size.chosen_experts * ((3 * own) + (2 * d));
    size.widest = std::max(inner, 2 * size.chosen_experts * own);
  }
  size.dropping_heads = config.attention_dropout > 0 ? real(size.heads) : 0;
}

}  // namespace

ModelSize::ModelSize(const transformer::ModelConfig& config, std::int64_t lora_rank)
    : layers(real(config.layers())),
      width(real(config.width())),
      vocabulary(real(config.vocab_size())),
      is_frozen(lora_rank > 0),
      saved_inputs(2 * width) {
  std::visit([&](const auto& architecture) { measure(architecture, real(lora_rank), *this); },
             config.architecture);
  if (is_frozen) {
    block += trainable_block;
  } else {
    trainable_block = block;
  }
}

}  // namespace lockstep::internal::cli
