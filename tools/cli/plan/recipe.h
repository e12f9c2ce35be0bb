// The trainer's settings that bear on speed and memory.
#pragma once

#include <cstdint>

namespace lockstep::internal::cli {

enum class Sharding : std::uint8_t { kDdp, kZero1, kZero2, kZero3 };
enum class Offload : std::uint8_t { kNone, kCpu, kNvme };
enum class Precision : std::uint8_t { kFp32, kBf16, kFp8 };
enum class Schedule : std::uint8_t { k1F1B, kInterleaved, kZeroBubble, kGPipe };

// What changes convergence, and so is never searched.
struct Work {
  std::int64_t seq_len = 0;
  std::int64_t samples_per_step = 0;  // Over all ranks.
  Precision precision = Precision::kFp32;

  // Of activations and gathered parameters.
  double element_bytes() const { return precision == Precision::kFp32 ? 4 : 2; }
};

// Ranks are numbered by stage, replica, shard, context and tensor, the last running fastest.
struct Recipe {
  Work work;
  int ranks = 1;
  int stages = 1;
  int context = 1;
  int tensor = 1;
  int expert_ranks = 1;
  int replicas = 1;  // As the trainer's flag has it, so 1 under DDP.
  Sharding strategy = Sharding::kZero3;
  Schedule schedule = Schedule::k1F1B;
  bool recompute = false;
  Offload offload = Offload::kNone;
  std::int64_t batch_size = 1;

  int teams() const { return ranks / (stages * context * tensor); }
  int copies() const { return strategy == Sharding::kDdp ? teams() : replicas; }
  // The ranks that share a flat.
  int shards() const { return teams() / copies() * context; }
  std::int64_t accumulate() const { return work.samples_per_step / teams() / batch_size; }
  int legs_per_stage() const { return schedule == Schedule::kInterleaved ? 2 : 1; }
  // Of one micro-batch, on one rank.
  double tokens() const { return static_cast<double>(batch_size * work.seq_len) / context; }
  // Whether gradients stay whole until the step.
  bool reduces_once() const { return stages > 1 || strategy == Sharding::kZero1; }
  bool gathers_once() const { return stages > 1 || strategy != Sharding::kZero3; }
};

}  // namespace lockstep::internal::cli
