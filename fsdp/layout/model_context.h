#pragma once

#include <cstdint>

#include <algorithm>
#include <iterator>
#include <memory>
#include <string>
#include "absl/strings/str_cat.h"
#include "lockstep/collectives/error.h"
#include "lockstep/collectives/runtime.h"
#include "lockstep/fsdp/cuts/team_axis.h"
#include "lockstep/fsdp/layout/direction.h"
#include "lockstep/fsdp/layout/layout.h"
#include "lockstep/fsdp/shard_stats.h"
#include "lockstep/offload/buffer_pool.h"

namespace lockstep::internal {

// A model's requests, and what each one's subject is.
enum class Action : std::uint8_t {
  kGather,               // A unit.
  kReduce,               // A flat's gradients.
  kReduceWithinReplica,  // The same, leaving the sum over replicas for later.
  kCopyMaster,           // One parameter's master values.
  kCopyBuffers,          // None.
  kSendTokens,           // To a unit of spread experts.
  kSendGradients,        // Of their results.
  kSendInputGradients,   // The same, with none for the weights.
  kPipelineWithExperts,  // None.
};

// A model's meetings.
enum class Call : std::uint8_t {
  kZeroGrad,
  kSync,
  kClip,
  kClamp,
  kGradient,
  kEditGradient,
  kDivide,
  kRead,
  kWrite,
  kLerp,
  kPipeline,
  kWriteSpread
};

// What the parts of one model's engine have in common. All of them need the runtime's Lock.
struct ModelContext {
  // Collective.
  ModelContext(Runtime& runtime, const UnitPlan& plan, const Settings& settings)
      : runtime(runtime),
        streams(runtime.streams()),
        settings(settings),

        replica_group(runtime.group(ranks_along(runtime.rank(), {settings.replicate}))),
        copy_ranks(
            ranks_along(runtime.rank(), {settings.pipeline, settings.shard, settings.tensor})),
        copy_group(runtime.group(copy_ranks)),
        tensor_axis(std::make_shared<TeamAxis>(runtime, TeamAxis::Kind::kTensor,
                                               ranks_along(runtime.rank(), {settings.tensor}))),
        context_axis(std::make_shared<TeamAxis>(runtime, TeamAxis::Kind::kContext,
                                                ranks_along(runtime.rank(), {settings.context}))),
        layout(plan, settings),
        pool(streams, runtime.device()),
        offloader(std::make_shared<Offloader>(settings.tiers, streams, runtime.device(),
                                              runtime.monitor().timeout())) {
    tensor_axis->scatters_sums = settings.is_sequence_parallel;
    for (const Unit& unit : layout.units) {
      shard_groups.push_back(&runtime.group(ranks_along(runtime.rank(), {unit.shard})));
      std::vector<int> ranks;
      for (const int stage : unit.stages)
        std::ranges::copy(
            ranks_along(settings.pipeline.moved(runtime.rank(), stage), {settings.replicate}),
            std::back_inserter(ranks));
      same_shards.push_back(unit.is_here ? &runtime.group(ranks) : nullptr);
    }
  }
  ModelContext(const ModelContext&) = delete;
  ModelContext& operator=(const ModelContext&) = delete;
  ~ModelContext() {
    tensor_axis->retire();
    context_axis->retire();
  }

  // Collective over the team. Its whole tensors are alike only if its random numbers are.
  void share_generators() const {
    context_axis->share_generators();
    tensor_axis->share_generators();
  }

  // They have the flat between them.
  Transport& shard_group(int flat) const { return *shard_groups[layout.flats[flat].unit]; }

  // Whether a flat's gradients are summed only within each replica. Stages must sum what is tied.
  bool is_summed_apart(int flat) const {
    const Flat& shape = layout.flats[flat];
    return replica_group.size() > 1 && layout.units[shape.unit].stages.size() == 1 &&
           std::ranges::any_of(shape.parameters,
                               [&](int parameter) { return keeps_replicas_apart[parameter]; });
  }
  // For an all-reduce over the replicas, or two exchanges that do the same.
  void count_replica_traffic(std::int64_t bytes) {
    counters.replica_traffic_bytes += 2 * bytes * (replica_group.size() - 1) / replica_group.size();
  }

  // A request about `subject`, which belongs to `unit`. Forward comes before backward, then the
  // earlier model, then the unit that is reached first.
  Request request(Action action, int subject, int unit, Direction direction) const {
    const int position = direction == Direction::kForward ? unit : layout.unit_count() - 1 - unit;
    return {.phase = static_cast<std::uint32_t>(direction),
            .owner = id,
            .position = static_cast<std::uint32_t>(position),
            .action = static_cast<std::uint32_t>(action),
            .subject = static_cast<std::uint32_t>(subject)};
  }

  template <typename... Arguments>
  Meeting meeting(Call call, const std::string& description, const Arguments&... arguments) const {
    return Meeting::of(id, call, absl::StrCat(description, " on model #", id), arguments...);
  }

  // Call it before anything that reads the shards.
  void require_values() const {
    if (!awaits_load) return;
    throw Error(
        "this model was built by lockstep::deferred_load, and has no weights until load_weights or "
        "a "
        "Checkpointer has loaded it. For fresh weights, build it with lockstep::deferred_init");
  }

  Runtime& runtime;
  Streams& streams;
  Settings settings;
  std::vector<Transport*> shard_groups;  // By unit.
  Transport& replica_group;              // They have the same shard.
  // By unit, if it is here: its replicas, on all of the stages that hold it.
  std::vector<Transport*> same_shards;
  // They have one copy of the model between them: the shard groups of all of a team's members.
  std::vector<int> copy_ranks;
  Transport& copy_group;
  AxisRef tensor_axis;
  AxisRef context_axis;
  Layout layout;
  BufferPool pool;
  std::shared_ptr<Offloader> offloader;  // Streams' tasks share it.
  ParticipantId id = 0;
  ShardStats counters;
  // By parameter, and the same on all ranks: whether its optimizer wants each replica's gradient
  // apart.
  std::vector<bool> keeps_replicas_apart = std::vector<bool>(layout.parameters.size());
  bool awaits_load = false;
};

}  // namespace lockstep::internal
