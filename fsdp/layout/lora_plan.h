#pragma once

#include <ATen/core/Tensor.h>
#include <functional>
#include <string>
#include <vector>

#include "lockstep/fsdp/libtorch/module_tree.h"
#include "lockstep/fsdp/shard_options.h"

namespace lockstep::internal {

// What ShardOptions::lora asks for, in two stages, so that bad options leave the module as it was.
class LoraPlan {
 public:
  struct Target {
    at::Tensor weight;
    at::Tensor a{};
    at::Tensor b{};
  };

  LoraPlan() = default;
  // Makes the adapters, and adds them to the tree. Throws if the options do not suit it.
  LoraPlan(ModuleNode& root, const ShardOptions& options);

  const std::vector<Target>& targets() const { return targets_; }
  // Freezes the module's parameters, and gives it the adapters.
  void apply() const;

 private:
  std::vector<Target> targets_;
  std::vector<decltype(ModuleNode::adopt)> adopters_;  // By target.
  std::vector<at::Tensor> frozen_;
};

double scale_of(const LoraOptions& options);
// Whether one of LoraOptions' names picks the submodule at `path`.
bool name_picks(const std::string& name, const std::string& path);

}  // namespace lockstep::internal
