// All that Lockstep needs of autograd's internals, whose headers are slow to compile and differ
// between versions of libtorch.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <optional>

namespace lockstep::internal {

// The graph task that this thread is working on, if it is inside a backward.
std::optional<int> current_graph_task();
// Whether the current graph task computes only some gradients, as for autograd::grad.
bool has_chosen_inputs();

// Whether this thread runs the operators of a backward itself, and not forward code inside one.
bool is_differentiating();

// The same, but also in a backward that makes a graph.
bool is_in_backward();
// Whether the node that this thread runs is that of an autograd::Function.
bool is_in_custom_function();

// Marks forward code that runs inside a backward, where it may turn grad mode off.
class RecomputationScope {
 public:
  RecomputationScope();
  RecomputationScope(const RecomputationScope&) = delete;
  RecomputationScope& operator=(const RecomputationScope&) = delete;
  ~RecomputationScope();

 private:
  std::optional<int> outer_;
};

// Runs `callback` when the current graph task has finished. If the task throws, the callback is
// destroyed without having run.
void after_graph_task(std::function<void()> callback);

// Passes the first gradient that `output`'s grad_fn computes through `replace`, if it is defined.
void replace_first_gradient(const at::Tensor& output,
                            std::function<at::Tensor(const at::Tensor&)> replace);

// Whether the current graph task may show the leaf's gradient to the user: through a hook, as a
// result of autograd::grad, or as part of a new graph.
bool gradient_is_observed(const at::Tensor& leaf);

// Takes each gradient that autograd would add to a leaf's grad(). It stays in place if the leaf's
// requires_grad is toggled.
class GradientTap {
 public:
  // The gradient may be undefined.
  using Receiver = std::function<void(const at::Tensor& gradient)>;

  GradientTap(const at::Tensor& leaf, Receiver receiver);
  GradientTap(const GradientTap&) = delete;
  GradientTap& operator=(const GradientTap&) = delete;
  ~GradientTap();

  // Autograd runs the receiver on the stream that was current when the tap was made, and joins that
  // with the gradient's. This makes it the one that is current now.
  void move_to_current_stream(const at::Tensor& leaf) const;

  // Whether the current graph task calls the receiver, or has already.
  bool is_in_current_task() const;

 private:
  struct Accumulator;
  std::unique_ptr<Accumulator> accumulator_;
};

}  // namespace lockstep::internal
