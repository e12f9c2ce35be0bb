// How the flags lay a model out over the ranks.

#pragma once

#include "lockstep/collectives/world.h"
#include "lockstep/examples/transformer/options.h"
#include "lockstep/fsdp/shard_options.h"
#include "lockstep/tools/transformer/model_config.h"

namespace transformer {

/// Throws, naming the flag, unless the ranks and the model divide as the options ask.
void check_layout(const ModelConfig& config, const ModelOptions& options, int world_size);

/// With the mesh, and with the weights that a team cuts.
lockstep::ShardOptions layout_for(const ModelConfig& config, const ModelOptions& options,
                                  const lockstep::World& world);

}  // namespace transformer
