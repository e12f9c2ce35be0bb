#pragma once

#include "lockstep/fsdp/shard_options.h"
#include "lockstep/fsdp/unit_plan.h"

namespace lockstep::internal {

// Marks the submodules that `options` picks by type, predicate or list. Throws if a rule picks
// none, or if a submodule cannot work when sharded.
ModuleNode module_tree(const torch::nn::Module& root, const ShardOptions& options);

}  // namespace lockstep::internal
