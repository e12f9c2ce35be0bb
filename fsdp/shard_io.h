// Moves values between whole tensors and shards. `assemble` is collective over a shard group, and
// the rest over all ranks. Joined ones count, so the ranks must have agreed on the call.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <vector>

#include "lockstep/fsdp/model_context.h"

namespace lockstep::internal {

// Fills the shards with rank 0's values, deferred ones included, and repoints the module's
// parameters at paged storage, one flat at a time, so that their old memory is freed on the way.
void take_over_parameters(ModelContext& context, const std::weak_ptr<Engine>& engine);

// These two concern this rank alone, and come between Gatherer::begin_update and end_update.
// Puts those of `values`, which are `range` of a flat, that this rank owns into its shards.
void store_in_shard(ModelContext& context, const Flat& flat, const Range& range,
                    const at::Tensor& values);
// Brings the flat's rounded shard, if it has one, up to date.
void round_shard(ModelContext& context, const Flat& flat);

// Returns `range` of a flat, whole. `mine` is the elements `held`, which include all of the range
// that this rank owns.
at::Tensor assemble(ModelContext& context, const Flat& flat, const Slab& mine, const Range& held,
                    const Range& range);

// Overwrites a contiguous tensor on the world's device with that of rank `root`.
void broadcast(Runtime& runtime, const at::Tensor& tensor, int root);

}  // namespace lockstep::internal
