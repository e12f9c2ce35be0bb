// A function under `recompute` runs with grad, and so builds the very graph that it would have. But
// what autograd saves goes into *slots*, which are emptied when it returns. The first node to ask
// for one has the function *repeated*, which fills them all again, in the order of their saving. No
// backward is ever started from inside another.

#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "lockstep/collectives/control/mutex.h"
#include "lockstep/fsdp/libtorch/operator_traits.h"
#include "lockstep/fsdp/libtorch/saved_tensors.h"
#include "lockstep/fsdp/recomputation/ambience.h"
#include "lockstep/fsdp/recomputation/write_log.h"

namespace lockstep::internal {

// One call of such a function. The graph's nodes own it.
class Segment : public std::enable_shared_from_this<Segment> {
 public:
  using Tensors = std::vector<at::Tensor>;
  using Function = std::function<Tensors(const Tensors&)>;

  // `kept_operators` are full names, such as "aten::linear".
  Segment(Function function, std::vector<std::string> kept_operators)
      : function_(std::move(function)), kept_operators_(std::move(kept_operators)) {}

  Tensors run_first(const Tensors& inputs);

  // For the fallback, which sees every operator of a run. `run` replaces the arguments on `stack`
  // with the results.
  static void observe(const c10::OperatorHandle& op, const OperatorTraits& traits,
                      std::vector<c10::IValue>& stack, absl::FunctionRef<void()> run);

 private:
  class Run;

  struct Slot {
    at::Tensor tensor;
    std::int64_t version = 0;  // Of the tensor, when it was saved.
    bool stays = false;        // It is never emptied.
    // Without one, a custom function saved it.
    std::optional<c10::OperatorHandle> saved_by{};
  };

  // Part of a kept operator's argument, which a repeat has although it skips the operator.
  struct ArgumentView {
    std::size_t argument;  // Counting tensors only.
    std::vector<std::int64_t> strides;
    std::int64_t offset;  // From the argument's own.
  };

  struct Save {
    std::weak_ptr<Slot> slot;
    std::vector<std::int64_t> shape;
    at::ScalarType dtype;
    std::optional<ArgumentView> view{};
  };

  struct KeptCall {
    c10::OperatorHandle op;
    std::vector<c10::IValue> results;
    std::int64_t versions;  // The results', added up.
    std::size_t end_of_saves;
    Ambience afterwards;
  };

  struct Input {
    SavedTensor tensor;
    std::size_t first_use;  // The same tensor may be passed twice.
  };

  at::Tensor unpack(Slot& slot);
  void repeat();
  Tensors detached_inputs() const;

  Function function_;
  std::vector<std::string> kept_operators_;
  std::vector<Input> inputs_;
  Ambience ambience_;
  WriteLog writes_;  // Of the first run.
  std::vector<Save> saves_;
  std::vector<KeptCall> kept_calls_;
  Mutex unpacking_;  // Autograd has a thread for each device.
};

}  // namespace lockstep::internal
