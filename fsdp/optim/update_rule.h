#pragma once

#include <torch/optim/optimizer.h>
#include <cmath>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <algorithm>
#include "lockstep/fsdp/gradients/gradient.h"

namespace lockstep::internal {

// How an optimizer turns gradients into new values. Parameters are named by their index in the
// layout. All ranks, joined ones too, make the same calls.
class UpdateRule {
 public:
  struct NewGroup {
    std::shared_ptr<torch::optim::OptimizerOptions> options;
    std::vector<int> parameters{};
  };

  // A gradient, whose sum may be overwritten, with what it is to change.
  struct Target : Gradient {
    Slab param;
    Slab rounded;  // Its copy in half precision, if one is kept.
  };

  struct Group {
    std::unique_ptr<torch::optim::OptimizerOptions> options;  // For this step.
    std::vector<Target> targets{};
  };

  struct Step {
    std::vector<Group> groups{};
    bool had_closure = false;  // Which has been called.
    std::int64_t count = 0;    // Of the steps before.
  };

  // What is kept for one parameter between steps, under libtorch's names. Empty until its first.
  struct State {
    std::optional<std::int64_t> step{};
    std::map<std::string, Slab> moments{};  // Each like the elements that this rank steps.
    // Likewise, if defined, but each replica has its own. It is of use only with the same shards.
    Slab residual{};
  };

  // An optimizer on this rank that saves its own state.
  struct Archived {
    std::string name;  // Of what it steps, whichever rank does.
    torch::optim::Optimizer* optimizer;
    c10::Device device;
    bool is_duplicate = false;  // Another rank has the same, and saves it.
  };

  virtual ~UpdateRule() = default;

  // Ranks must have it in common.
  virtual std::string describe() const = 0;
  // Throws if a group cannot have them.
  virtual void check_options(const torch::optim::OptimizerOptions& /*options*/) const {}
  // Throws if it cannot step one of the parameters.
  virtual void check_parameters(const NewGroup& /*group*/) const {}
  // Options of an optimizer_kind() that a joined rank can fill in, if they are not like the
  // defaults.
  virtual std::unique_ptr<torch::optim::OptimizerOptions> blank_options(
      const std::string& /*kind*/) const {
    return nullptr;
  }
  // Collective, within recoverable().
  virtual void add_groups(std::span<const NewGroup> groups) = 0;
  // How many slabs a step would allocate for each parameter of a group.
  virtual int moment_count(std::size_t /*group*/,
                           const torch::optim::OptimizerOptions& /*options*/) {
    return 0;
  }

  // Whether, after that many steps, it takes a group's gradients before replicas have added them
  // up.
  virtual bool takes_replicas_apart(const torch::optim::OptimizerOptions& /*options*/,
                                    std::int64_t /*steps*/) const {
    return false;
  }

  // Whether update() also writes each `rounded`. Otherwise that takes a pass of its own.
  virtual bool rounds() const { return false; }
  // Whether update() may change parameters that have no gradient.
  virtual bool changes_all() const { return false; }
  // Collective. A parameter whose factor is not finite must not change, nor its state.
  virtual void update(const Step& step) = 0;

  // Throws if a checkpoint would lack some of the state.
  virtual void require_savable() const {}
  // If it has a value, that is where the state is, and not in state().
  virtual std::optional<std::vector<Archived>> archived() { return std::nullopt; }
  // The rank that steps all of a parameter's elements. Without one, each steps those that it owns.
  virtual std::optional<int> owner(int /*parameter*/) const { return std::nullopt; }
  // For a parameter that this rank steps. The moments are the rule's own, unless it has an owner.
  // Throws if the state is of a kind unknown to Lockstep.
  virtual State state(int parameter) = 0;
  // Takes what state() gave for the same kind of optimizer.
  virtual void set_state(int parameter, State state) = 0;
};

// Calls `visit` with each target and what to multiply its sum by, leaving out those that are to be
// skipped. A wrapped optimizer cannot skip on the device, so after clipping the host must look.
template <typename Visit>
void for_each_finite(std::span<const UpdateRule::Target> targets, const Visit& visit) {
  for_each_factor(targets, [&](std::span<const UpdateRule::Target> run) {
    const double factor = run[0].factor.defined() ? run[0].factor.item<double>() : 1;
    if (!std::isfinite(factor)) return;
    for (const UpdateRule::Target& target : run) visit(target, target.scale * factor);
  });
}

// Whether a wrapped optimizer must not even count the step, given how many targets were visited.
inline bool is_skipped(const UpdateRule::Step& step, std::size_t finite_targets) {
  return finite_targets == 0 &&
         std::ranges::any_of(step.groups,
                             [](const UpdateRule::Group& group) { return !group.targets.empty(); });
}

}  // namespace lockstep::internal
