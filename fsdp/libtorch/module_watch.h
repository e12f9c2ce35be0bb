#pragma once

#include <ATen/core/Tensor.h>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "lockstep/fsdp/libtorch/module_tree.h"

namespace lockstep::internal {

// Notices surgery on a module after it was sharded. C++ modules have no hooks, so it looks. A
// module that has been destroyed counts as unchanged.
class ModuleWatch {
 public:
  struct Tensors {
    std::vector<NamedTensor> parameters{};
    std::vector<NamedTensor> buffers{};
  };
  // Returns nullopt once the module is gone.
  using Look = std::function<std::optional<Tensors>(bool with_buffers)>;

  ModuleWatch() = default;
  explicit ModuleWatch(Look look);

  // These throw, naming the first that has been added, replaced or removed.
  void require_same_parameters() const;
  void require_same_tensors() const;

 private:
  Look look_;
  Tensors sharded_;
};

ModuleWatch watch_module(torch::nn::Module& module);
ModuleWatch watch_module(const torch::jit::Module& module);

}  // namespace lockstep::internal
