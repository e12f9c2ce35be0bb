#pragma once

#include <cstdint>

#include "lockstep/collectives/runtime.h"
#include "lockstep/fsdp/layout.h"
#include "lockstep/fsdp/shard_stats.h"
#include "lockstep/offload/buffer_pool.h"

namespace lockstep::internal {

// What the parts of one model's engine have in common. All of them need the runtime's Lock.
struct ModelContext {
  ModelContext(Runtime& runtime, const UnitPlan& plan)
      : runtime(runtime),
        streams(runtime.streams()),
        shard_group(runtime.transport()),
        layout(plan, shard_group.rank(), shard_group.size()),
        pool(streams, runtime.device()) {}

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
  Transport& shard_group;  // The ranks that hold one copy of the model between them.
  Layout layout;
  BufferPool pool;
  ParticipantId id = 0;
  ShardStats counters;
};

}  // namespace lockstep::internal
