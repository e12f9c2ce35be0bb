#pragma once

#include "lockstep/fsdp/shard_options.h"
#include "lockstep/fsdp/unit_plan.h"

namespace torch::jit {
struct Module;
}  // namespace torch::jit

namespace lockstep::internal {

// Marks the submodules that `options` picks by type, predicate or list. Throws if a rule picks
// none, or if a submodule cannot work when sharded.
ModuleNode module_tree(const torch::nn::Module& root, const ShardOptions& options);
ModuleNode module_tree(const torch::jit::Module& root, const ShardOptions& options);

// Of the module and all its submodules, under their full names.
std::vector<NamedTensor> parameters_of(const torch::nn::Module& module);
std::vector<NamedTensor> buffers_of(const torch::nn::Module& module);

}  // namespace lockstep::internal
