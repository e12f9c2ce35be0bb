// How a module is cut into units. docs/design.md has the glossary.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>
#include <vector>

#include "lockstep/fsdp/layout/lora_plan.h"
#include "lockstep/fsdp/libtorch/module_tree.h"
#include "lockstep/fsdp/libtorch/module_watch.h"
#include "lockstep/fsdp/shard_options.h"

namespace lockstep::internal {

struct UnitPlan {
  struct Unit {
    std::string name;
    std::vector<NamedTensor> parameters{};
    std::vector<int> stages{0};  // Ascending. Those that hold it.
    bool is_spread = false;      // It is an Experts layer, over several ranks.
  };

  // The root, which may be empty, and then the others in the order of their registration. A module
  // whose parameters lie on different stages gives several.
  std::vector<Unit> units;
  // In the module's own order, each once.
  std::vector<at::Tensor> parameters;
  std::vector<NamedTensor> buffers;
  std::vector<NamedTensor> ignored;
  // Every name of every parameter and buffer. A tied one has several.
  std::vector<NamedTensor> names;
  std::vector<std::string> module_paths;
  std::vector<at::Tensor> embeddings;  // Their tables.
  std::vector<int> leg_sizes;          // Of a pipeline.
  std::vector<ExpertsLayer> experts;
  ModuleWatch module;
  LoraPlan lora;
};

bool path_matches(const std::string& pattern, const std::string& path);

// Throws if the module cannot be sharded.
UnitPlan plan_units(ModuleNode root, const ShardOptions& options);

// A line per tensor, with everything that ranks must have in common.
std::vector<std::string> describe(const UnitPlan& plan);

}  // namespace lockstep::internal
