#pragma once

#include <torch/optim/optimizer.h>
#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "lockstep/fsdp/optim/wrapped_type.h"

namespace lockstep::internal {

std::string name_of(const WrappedType& type);
// Whether it has a save() of its own, and not one of libtorch's.
bool saves_itself(const WrappedType& type);
// Throws if it has members that nothing saves.
void require_savable(const WrappedType& type);

// A torch::optim optimizer over stand-ins for parameters. It refuses what would work only
// unsharded.
class Wrapped {
 public:
  // `type` must outlive it.
  Wrapped(const WrappedType& type, const std::vector<WrappedType::Group>& groups)
      : type_(&type), optimizer_(type.build(groups)) {}

  torch::optim::Optimizer& optimizer() const { return *optimizer_; }
  void add_group(const WrappedType::Group& group) const;
  void set_options(std::size_t group, const torch::optim::OptimizerOptions& options) const;
  // Steps, and drops the gradients.
  void step(bool had_closure) const;

 private:
  std::vector<std::string> options_memory() const;
  std::vector<at::Tensor> parameters() const;

  const WrappedType* type_;
  std::unique_ptr<torch::optim::Optimizer> optimizer_;
};

}  // namespace lockstep::internal
