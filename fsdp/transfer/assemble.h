// Puts tensors together from their shards. Joined ranks count, so the ranks must have agreed on it.

#pragma once

#include <ATen/core/Tensor.h>
#include <optional>

#include "lockstep/fsdp/layout/model_context.h"
#include "lockstep/fsdp/transfer/redistribute.h"

namespace lockstep::internal {

// A transfer within the copy group, of `range` of a parameter or of anything sharded like it, to
// one rank of that group or to all. `owned` is this rank's elements.
Transfer from_shards(ModelContext& context, int parameter, const Slab& owned, const Range& range,
                     std::optional<int> receiver);

// Collective over the copy group. All of such a tensor, in the parameter's whole shape.
at::Tensor assemble(ModelContext& context, int parameter, const Slab& owned);

// Collective over the shard groups of all stages. Some of a flat's master values.
at::Tensor assemble_range(ModelContext& context, const Flat& flat, const Range& range);

}  // namespace lockstep::internal
