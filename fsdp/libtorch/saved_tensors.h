// How autograd keeps tensors for backward.

#pragma once

#include <ATen/core/Tensor.h>
#include <functional>
#include <memory>

namespace lockstep::internal {

// While it lives, each tensor that autograd saves on this thread goes to `pack`, and autograd keeps
// what that returns. They nest, and the innermost applies.
class SavedTensorHooks {
 public:
  using Unpack = std::function<at::Tensor()>;
  using Pack = std::function<Unpack(const at::Tensor&)>;

  // While it lives, none applies.
  class Suspension {
   public:
    Suspension();
    Suspension(const Suspension&) = delete;
    Suspension& operator=(const Suspension&) = delete;
    ~Suspension();

   private:
    const Pack* outer_;
  };

  explicit SavedTensorHooks(Pack pack);
  SavedTensorHooks(const SavedTensorHooks&) = delete;
  SavedTensorHooks& operator=(const SavedTensorHooks&) = delete;
  ~SavedTensorHooks();

 private:
  Pack pack_;
  const Pack* outer_;
};

// A tensor that is saved as an operator's input is: through the hooks, or else with a check that
// it has not changed.
class SavedTensor {
 public:
  explicit SavedTensor(const at::Tensor& tensor);
  at::Tensor get() const { return get_(); }

 private:
  std::function<at::Tensor()> get_;
};

// Whether the current backward leaves what was saved in place, for another.
bool graph_is_retained();

}  // namespace lockstep::internal
