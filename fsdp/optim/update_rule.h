#pragma once

#include <torch/optim/optimizer.h>

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

namespace lockstep::internal {

// How an optimizer turns gradients into new values. It is built from parameter groups that hold,
// for each parameter, a view of the elements that this rank owns, which may be none.
class UpdateRule {
 public:
  // The gradient of a group's parameter is sum * scale * factor. The sum may be overwritten.
  struct Gradient {
    std::size_t index;  // Within its group.
    at::Tensor sum;
    double scale;
    at::Tensor factor;  // A double scalar, or undefined for 1.
  };
  struct Group {
    std::unique_ptr<torch::optim::OptimizerOptions> options;  // For this step.
    std::vector<Gradient> gradients{};
  };

  virtual ~UpdateRule() = default;

  // A parameter whose factor is not finite must not change, nor its state.
  virtual void update(std::span<const Group> groups) = 0;
};

// Runs a stock optimizer, which was built on the views.
std::unique_ptr<UpdateRule> make_torch_rule(std::unique_ptr<torch::optim::Optimizer> optimizer);

}  // namespace lockstep::internal
