#pragma once

#include <ATen/core/Tensor.h>
#include <functional>
#include <optional>
#include <string>
#include <vector>
#include "lockstep/fsdp/local_experts.h"
#include "lockstep/fsdp/shard_options.h"

namespace torch::jit {
struct Module;
}  // namespace torch::jit

namespace lockstep::internal {

struct NamedTensor {
  std::string name;
  at::Tensor tensor;
  // Set if the module may bind the name to another tensor, as TorchScript can a buffer's.
  std::function<at::Tensor()> look_up{};

  NamedTensor now() const { return {name, look_up ? look_up() : tensor, look_up}; }
};

struct ExpertsLayer {
  std::string path;
  std::vector<ExpertWeight> weights;
  ExpertFunction function;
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
  bool is_embedding = false;
  // Registers a new parameter under its own name. Unset if the module cannot take one.
  std::function<void(const std::string&, const at::Tensor&)> adopt{};
  // Of an Experts layer.
  std::optional<ExpertsLayer> experts{};
};

std::string join_path(const std::string& path, const std::string& name);

// Marks the submodules that `options` picks by type, predicate or list. Throws if a rule picks
// none, or if a submodule cannot work when sharded.
ModuleNode module_tree(torch::nn::Module& root, const ShardOptions& options);
ModuleNode module_tree(const torch::jit::Module& root, const ShardOptions& options);

// Of the module and all its submodules, under their full names.
std::vector<NamedTensor> parameters_of(const torch::nn::Module& module);
std::vector<NamedTensor> buffers_of(const torch::nn::Module& module);

}  // namespace lockstep::internal
