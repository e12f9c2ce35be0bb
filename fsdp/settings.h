#pragma once

#include <string>
#include <vector>

#include "lockstep/fsdp/shard_options.h"
#include "lockstep/fsdp/unit_plan.h"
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

  Strategy strategy;
  Tiers tiers;
  std::vector<int> shard_ranks;    // They hold one copy of the model between them.
  std::vector<int> replica_ranks;  // They hold the same shard.
  bool replicas_are_adjacent = false;
  std::vector<UnitSettings> units;
  std::optional<std::int64_t> gather_budget_bytes;
  CustomCollective all_gather;
  CustomCollective reduce_scatter;
  CustomCollective reduce_hook;
};

}  // namespace lockstep::internal
