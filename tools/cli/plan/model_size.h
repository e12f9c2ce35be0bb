#pragma once

#include <cstdint>

#include "lockstep/tools/transformer/model_config.h"

namespace lockstep::internal::cli {

// A model, in elements. Where only some layers have experts, a block is the mean of all.
struct ModelSize {
  ModelSize(const transformer::ModelConfig& config, std::int64_t lora_rank);

  double parameters() const { return root + (layers * (block + experts)); }
  double trainable() const {
    return layers * trainable_block + (is_frozen ? 0 : root + (layers * experts));
  }
  double head() const { return vocabulary * width; }

  double layers = 0;
  double width = 0;
  double vocabulary = 0;
  double root = 0;     // The embeddings, the last norm and any head.
  double block = 0;    // Without its experts.
  double experts = 0;  // Of one block.
  double trainable_block = 0;
  bool is_frozen = false;  // All but its adapters.

  std::int64_t heads = 0;
  std::int64_t key_value_heads = 0;
  std::int64_t mlp_width = 0;
  std::int64_t expert_count = 0;
  double chosen_experts = 0;  // By each token.
  double queries = 0;
  double keys = 0;
  double window = 0;  // Of the layers that slide.
  double sliding_share = 0;

  // Per token and block, what backward needs, in the compute dtype: the layers' inputs, which
  // tensor parallelism keeps whole, and the rest.
  double saved_inputs = 0;
  double saved_within = 0;
  double widest = 0;
  // With dropout, the CPU keeps the attention weights of this many heads.
  double dropping_heads = 0;
};

}  // namespace lockstep::internal::cli
