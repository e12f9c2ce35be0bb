#pragma once

#include <torch/optim/optimizer.h>

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "lockstep/fsdp/gradients/gradient.h"
#include "lockstep/offload/offloader.h"

namespace lockstep::internal {

// How an optimizer turns gradients into new values. It is built from parameter groups that hold,
// for each parameter, a view of the elements that this rank owns, which may be none. Where the
// Offloader does not work in place, they hold stand-ins of one element instead.
class UpdateRule {
 public:
  // A gradient, whose sum may be overwritten, with what it is to change.
  struct Target : Gradient {
    std::size_t index;  // Within its group.
    Slab param;
    Slab rounded;  // Its copy in half precision, if one is kept.
  };

  struct Group {
    std::unique_ptr<torch::optim::OptimizerOptions> options;  // For this step.
    std::vector<Target> targets{};
  };

  // What is kept for one parameter between steps, under libtorch's names. Empty until its first.
  struct State {
    std::optional<std::int64_t> step{};
    std::map<std::string, Slab> moments{};  // Each like the parameter's slab.
  };

  virtual ~UpdateRule() = default;

  // How many moments a step would keep for each parameter of a group.
  virtual int moment_count(std::size_t group, const torch::optim::OptimizerOptions& options) = 0;
  // The moments are the rule's own. Throws if the state is of a kind unknown to Lockstep.
  virtual State state(std::size_t group, std::size_t index) = 0;
  // Takes what state() gave for the same kind of optimizer.
  virtual void set_state(std::size_t group, std::size_t index, State state) = 0;

  // Whether update() also writes each `rounded`. Otherwise that takes a pass of its own.
  virtual bool rounds() const { return false; }
  // A parameter whose factor is not finite must not change, nor its state.
  virtual void update(std::span<const Group> groups) = 0;
};

// Runs a stock optimizer, which was built on those groups.
std::unique_ptr<UpdateRule> make_torch_rule(std::unique_ptr<torch::optim::Optimizer> optimizer,
                                            Offloader& offloader);

}  // namespace lockstep::internal
