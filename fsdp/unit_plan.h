// Vocabulary, for all of fsdp/:
//
//   unit      Parameters that are gathered together: a block, or the root with whatever is left.
//   flat      Those of a unit's parameters that share a dtype and are all trainable or all frozen,
//             laid end to end.
//   shard     The one contiguous part of a flat that a rank owns, in master precision.
//   whole     Not sharded. A unit is *resident* while this rank holds it whole.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "lockstep/fsdp/shard_options.h"

namespace lockstep::internal {

struct NamedTensor {
  std::string name;
  at::Tensor tensor;
  // Set if the module may bind the name to another tensor, as TorchScript can a buffer's.
  std::function<at::Tensor()> look_up{};

  NamedTensor now() const { return {name, look_up ? look_up() : tensor, look_up}; }
};

// A module of any kind, reduced to what sharding needs. A module that is registered in two places
// appears twice.
struct ModuleNode {
  std::string path;  // Empty for the root.
  bool is_unit = false;
  std::vector<NamedTensor> parameters{};  // Its own, under their full names.
  std::vector<NamedTensor> buffers{};
  std::vector<ModuleNode> children{};
  const void* identity = nullptr;
};

struct UnitPlan {
  struct Unit {
    std::string name;
    std::vector<NamedTensor> parameters{};
  };

  // The root, which may be empty, and then the others in the order of their registration.
  std::vector<Unit> units;
  // In the module's own order, each once.
  std::vector<at::Tensor> parameters;
  std::vector<NamedTensor> buffers;
  std::vector<NamedTensor> ignored;
  // Every name of every parameter and buffer. A tied one has several.
  std::vector<NamedTensor> names;
};

std::string join_path(const std::string& path, const std::string& name);
bool path_matches(const std::string& pattern, const std::string& path);

// Throws if the module cannot be sharded.
UnitPlan plan_units(ModuleNode root, const ShardOptions& options);

// A line per tensor, with everything that ranks must have in common.
std::vector<std::string> describe(const UnitPlan& plan);

}  // namespace lockstep::internal
