#pragma once

#include <cstdint>

#include "lockstep/collectives/runtime.h"
#include "lockstep/fsdp/layout.h"
#include "lockstep/fsdp/shard_stats.h"
#include "lockstep/offload/buffer_pool.h"

namespace lockstep::internal {

// What the parts of one model's engine have in common. All of them need the runtime's Lock.
struct ModelContext {
  // Collective.
  ModelContext(Runtime& runtime, const UnitPlan& plan, const Settings& settings)
      : runtime(runtime),
        streams(runtime.streams()),
        settings(settings),
        shard_group(runtime.group(settings.shard_ranks)),
        replica_group(runtime.group(settings.replica_ranks)),
        layout(plan, settings, shard_group.rank()),
        pool(streams, runtime.device()),
        offloader(std::make_shared<Offloader>(settings.tiers, streams, runtime.device())) {}

  // A request about `subject`, which belongs to `unit`.
  Request request(Action action, int subject, int unit, Direction direction) const {
    const int position = direction == Direction::kForward ? unit : layout.unit_count() - 1 - unit;
    return {.direction = direction,
            .model = id,
            .position = static_cast<std::uint32_t>(position),
            .action = action,
            .subject = static_cast<std::uint32_t>(subject)};
  }

  Runtime& runtime;
  Streams& streams;
  Settings settings;
  Transport& shard_group;
  Transport& replica_group;
  Layout layout;
  BufferPool pool;
  std::shared_ptr<Offloader> offloader;  // Streams' tasks hold it too.
  ParticipantId id = 0;
  ShardStats counters;
};

}  // namespace lockstep::internal
