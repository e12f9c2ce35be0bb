#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "lockstep/examples/transformer/data/dealer.h"
#include "lockstep/fsdp/shard_options.h"

namespace transformer {

enum class OptimizerKind : std::uint8_t { kAdamW, kSgd, kMuon, kOneBitAdam };
enum class ScheduleKind : std::uint8_t { kConstant, kCosine };
enum class Precision : std::uint8_t { kAuto, kFp32, kBf16, kFp16, kFp8 };

/// The ranks that work on one batch. Those of one stage are consecutive.
struct TeamOptions {
  int size() const { return stages * context * tensor; }
  /// The number of the team that a rank is in.
  int index_of(int rank, int world_size) const {
    return rank % (world_size / stages) / (context * tensor);
  }

  int stages = 1;
  lockstep::PipelineSchedule schedule = lockstep::PipelineSchedule::k1F1B;
  int context = 1;
  int tensor = 1;
  bool sequence_parallel = true;
};

struct ModelOptions {
  lockstep::Strategy strategy{};
  int replicas = 1;
  Precision precision{};
  bool recompute{};
  bool fused{};
  std::optional<lockstep::LoraOptions> lora{};  ///< As settle_lora() leaves it.
  lockstep::OffloadPolicy offload{};
  TeamOptions team{};
  int expert_ranks = 1;
};

struct OptimizerOptions {
  OptimizerKind kind{};
  double lr{};
  double min_lr{};
  ScheduleKind schedule{};
  std::int64_t warmup_steps{};
  double beta2{};
  double weight_decay{};
  std::optional<std::int64_t> onebit_after;
};

struct CheckpointOptions {
  /// Whether the run may write anything. If so, an empty `output` stands for a new folder.
  bool save{};
  std::filesystem::path output;
  std::filesystem::path resume;
  std::int64_t save_every{};
  std::chrono::nanoseconds autosave_every{};
  std::optional<int> keep_last;
  bool save_in_background{};
  bool merge_lora{};
  bool save_frozen = true;
  std::filesystem::path export_folder{};
  Precision export_precision{};
};

/// Those flags that a resumed run keeps, by name, as text.
using RunFlags = std::map<std::string, std::string>;

/// A run's settings. The flags of the same names, in flags.cc, explain them and have the defaults.
struct TrainOptions {
  std::string model;
  std::filesystem::path adapter;
  std::optional<double> dropout;
  std::optional<double> router_loss;
  ModelOptions model_options;

  std::vector<std::string> data;
  std::vector<std::string> val_data;
  DealOptions dealing;
  int token_bits{};
  std::optional<std::int64_t> seq_len;
  bool pack{};
  std::int64_t batch_size{};
  std::int64_t accumulate{};

  std::optional<std::int64_t> steps;
  std::optional<std::int64_t> epochs;
  OptimizerOptions optimizer;
  double clip{};

  CheckpointOptions checkpoints;

  std::int64_t eval_every{};
  bool summary{};
  std::string metrics;
  std::string tensorboard;
  std::string trace;
  std::int64_t sample_tokens{};

  RunFlags flags;
  /// Those of them that the command line has.
  std::set<std::string> given;
};

}  // namespace transformer
