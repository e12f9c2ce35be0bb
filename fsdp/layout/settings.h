#pragma once

#include <string>
#include <vector>

#include <optional>
#include "lockstep/collectives/axis.h"
#include "lockstep/fsdp/layout/cut_plan.h"
#include "lockstep/fsdp/layout/fp8_plan.h"
#include "lockstep/fsdp/layout/unit_plan.h"
#include "lockstep/fsdp/shard_options.h"
#include "lockstep/offload/offloader.h"

namespace lockstep::internal {

struct UnitSettings {
  MixedPrecisionPolicy precision;
  bool kept = false;  // Stays gathered from forward to backward.
  // If not empty, the ranks over which it is sharded again after its first gather.
  std::vector<int> reshard_ranks{};
};

// ShardOptions, checked and with every default worked out. The strategies are all settings of one
// engine: DDP is sharding over one rank, and ZeRO-1 and ZeRO-2 never evict.
struct Settings {
  // Throws, naming the options, if they contradict each other or the model.
  Settings(const ShardOptions& chosen, const UnitPlan& plan, const World& world);

  // Lines that must be the same on all ranks.
  std::vector<std::string> describe(const UnitPlan& plan) const;
  // "ZeRO-3 (shards: 4, replicas: 2)"
  std::string describe_strategy() const;

  std::optional<Cut> cut_of(const at::Tensor& parameter) const;
  std::optional<Fp8Scaling> fp8_of(const at::Tensor& parameter) const;
  int stage() const { return pipeline.coordinate(rank); }
  // Those whose gradients are summed. Along the context, each rank counts as a team.
  int team_count() const { return replicate.size() * shard.size(); }
  // One rank stands for its team wherever teammates would count the same thing.
  bool leads_team() const { return tensor.coordinate(rank) == 0; }

  Strategy strategy;
  Tiers tiers;
  int rank;
  // The context is part of one of the first two as well.
  Axis replicate;
  Axis shard;
  Axis context;
  Axis tensor;
  Axis pipeline;
  // Shard, context and tensor together are these two, for a unit whose experts are spread.
  Axis expert_shard;
  Axis expert;
  std::optional<PipelinePlan> layers;
  std::vector<int> leg_sizes;
  Cuts cuts;
  bool is_sequence_parallel = false;
  std::vector<UnitSettings> units;
  Fp8Weights fp8;
  std::optional<std::int64_t> gather_budget_bytes;
  CustomCollective all_gather;
  CustomCollective reduce_scatter;
  CustomCollective reduce_hook;
  std::optional<LoraOptions> lora;
  bool caches_host_memory;
};

}  // namespace lockstep::internal
