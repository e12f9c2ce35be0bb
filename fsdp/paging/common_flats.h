#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "lockstep/fsdp/layout/model_context.h"

namespace lockstep::internal {

// Collective. Where CPU ranks share a host, lays flats out whole in memory that all of them map,
// and makes each rank's part the shard that it would send. Operators then read the others' shards
// in place. Returns those *common* flats, by flat, and an undefined tensor for any other.
std::vector<at::Tensor> make_common_flats(ModelContext& context);

}  // namespace lockstep::internal
