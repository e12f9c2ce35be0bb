#include "lockstep/fsdp/libtorch/autograd_bridge.h"

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/variable.h>

#include <utility>

namespace lockstep::internal {
namespace {

namespace autograd = torch::autograd;

thread_local std::optional<int> recomputing_task;

// Leaves the accumulator nothing to do, so grad() is never touched.
class Divert final : public autograd::FunctionPreHook {
 public:
  explicit Divert(GradientTap::Receiver receiver) : receiver_(std::move(receiver)) {}

  autograd::variable_list operator()(const autograd::variable_list& gradients) override {
    receiver_(gradients.front());
    return {at::Tensor()};
  }

 private:
  GradientTap::Receiver receiver_;
};

class ReplaceFirst final : public autograd::FunctionPostHook {
 public:
  explicit ReplaceFirst(std::function<at::Tensor(const at::Tensor&)> replace)
      : replace_(std::move(replace)) {}

  autograd::variable_list operator()(const autograd::variable_list& outputs,
                                     const autograd::variable_list& /*inputs*/) override {
    autograd::variable_list gradients = outputs;
    if (gradients.front().defined()) gradients.front() = replace_(gradients.front());
    return gradients;
  }

 private:
  std::function<at::Tensor(const at::Tensor&)> replace_;
};

}  // namespace

std::optional<int> current_graph_task() {
  const int task = autograd::get_current_graph_task_id();
  return task == -1 ? std::nullopt : std::optional(task);
}

bool has_chosen_inputs() { return !autograd::get_current_graph_task_exec_info()->empty(); }

bool is_differentiating() { return is_in_backward() && !c10::GradMode::is_enabled(); }

bool is_in_backward() {
  const std::optional<int> task = current_graph_task();
  return task && task != recomputing_task;
}

bool is_in_custom_function() {
  const auto node = autograd::get_current_node();
  return node && node->name().starts_with("torch::autograd::CppNode");
}

RecomputationScope::RecomputationScope()
    : outer_(std::exchange(recomputing_task, current_graph_task())) {}

RecomputationScope::~RecomputationScope() { recomputing_task = outer_; }

void after_graph_task(std::function<void()> callback) {
  autograd::Engine::get_default_engine().queue_callback(std::move(callback));
}

void replace_first_gradient(const at::Tensor& output,
                            std::function<at::Tensor(const at::Tensor&)> replace) {
  if (const auto& node = output.grad_fn()) {
    node->add_post_hook(std::make_unique<ReplaceFirst>(std::move(replace)));
  }
}

bool gradient_is_observed(const at::Tensor& leaf) {
  return c10::GradMode::is_enabled() || has_chosen_inputs() || !autograd::impl::hooks(leaf).empty();
}

// The leaf holds its accumulator only weakly. The kind of pointer depends on libtorch's version.
struct GradientTap::Accumulator {
  decltype(autograd::impl::grad_accumulator(at::Tensor())) node;
};

GradientTap::GradientTap(const at::Tensor& leaf, Receiver receiver)
    : accumulator_(std::make_unique<Accumulator>()) {
  const bool required = leaf.requires_grad();
  leaf.set_requires_grad(true);
  accumulator_->node = autograd::impl::grad_accumulator(leaf);
  leaf.set_requires_grad(required);
  accumulator_->node->add_pre_hook(std::make_unique<Divert>(std::move(receiver)));
}

GradientTap::~GradientTap() = default;

void GradientTap::move_to_current_stream(const at::Tensor& leaf) const {
  accumulator_->node->clear_input_metadata();
  accumulator_->node->add_input_metadata(leaf);
}

bool GradientTap::is_in_current_task() const {
  autograd::Node* node = accumulator_->node.get();
  // A task that was given its inputs lists what it runs; any other runs its whole graph.
  const auto* chosen = autograd::get_current_graph_task_exec_info();
  if (chosen->empty()) return autograd::get_current_graph_task_nodes_in_graph()->contains(node);
  const auto found = chosen->find(node);
  return found != chosen->end() && found->second.needed_;
}

}  // namespace lockstep::internal
