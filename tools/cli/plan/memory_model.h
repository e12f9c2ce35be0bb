// What the trainer needs of one rank's memory at its peak.
#pragma once

#include <cstdint>
#include <string>

#include "lockstep/tools/transformer/model_config.h"

namespace lockstep::internal::cli {

// A model, in elements.
struct ModelSize {
  ModelSize(const transformer::ModelConfig& config, std::int64_t lora_rank);

  double parameters() const { return root + (layers * block); }
  double trainable() const { return trainable_root + (layers * trainable_block); }

  double layers = 0;
  double width = 0;
  double vocabulary = 0;
  double root = 0;  // The embeddings, the last norm and any head.
  double block = 0;
  double trainable_root = 0;
  double trainable_block = 0;
  // Per token and block: what backward needs, in the compute dtype.
  double saved = 0;
  double widest = 0;
  // With dropout, the CPU keeps the attention weights of this many heads.
  double dropping_heads = 0;
};

enum class Sharding : std::uint8_t { kDdp, kZero2, kZero3 };
enum class Offload : std::uint8_t { kNone, kCpu, kNvme };

struct Recipe {
  Sharding strategy = Sharding::kZero3;
  int ranks = 1;
  int replicas = 1;
  bool on_gpu = false;
  bool in_bf16 = false;
  bool recompute = false;
  Offload offload = Offload::kNone;
  std::int64_t seq_len = 0;
  std::int64_t batch_size = 1;

  int shards() const { return strategy == Sharding::kDdp ? 1 : ranks / replicas; }
};

// In bytes.
struct Memory {
  double runtime = 0;
  double parameters = 0;
  double gradients = 0;
  double optimizer = 0;
  double gathered = 0;
  double in_flight = 0;  // Whole gradients, on their way to being reduced.
  double activations = 0;
  double logits = 0;
  double staging = 0;
  double offloaded = 0;  // On the host or the disk, and so not in the total.

  double total() const {
    return runtime + parameters + gradients + optimizer + gathered + in_flight + activations +
           logits + staging;
  }
};

Memory estimate(const ModelSize& model, const Recipe& recipe);

}  // namespace lockstep::internal::cli
