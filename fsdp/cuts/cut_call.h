#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/stack.h>
#include <cstddef>
#include <optional>
#include <span>
#include <string_view>

#include "lockstep/fsdp/cuts/cut_tensor.h"
#include "lockstep/fsdp/cuts/moves.h"

namespace lockstep::internal {

// One call of an operator, some of whose tensors are cut along `axis`. Its arguments are on top of
// the stack, and its results replace them.
struct CutCall {
  const c10::OperatorHandle& op;
  torch::jit::Stack& stack;
  AxisRef axis;

  // Without its namespace.
  std::string_view name() const {
    const std::string_view full = op.schema().name();
    return full.substr(full.rfind(':') + 1);
  }
  std::span<c10::IValue> arguments() const {
    return std::span(stack).last(op.schema().arguments().size());
  }
  std::span<c10::IValue> results() const {
    return std::span(stack).last(op.schema().returns().size());
  }
  // Null if the operator has none of that name.
  c10::IValue* find(std::string_view argument) const;
  // Undefined if it is anything else.
  at::Tensor tensor(std::size_t i) const {
    return arguments()[i].isTensor() ? arguments()[i].toTensor() : at::Tensor();
  }

  std::optional<Cut> cut_of(const at::Tensor& tensor) const {
    const CutTensor* own = CutTensor::on(*axis, tensor);
    return own != nullptr ? own->cut : std::nullopt;
  }
  // For work that is cut along `dimension` of an operand: its part, or all of it if it is broadcast
  // there.
  at::Tensor operand(const at::Tensor& tensor, const Cut& cut, std::int64_t dimension) const {
    return dimension < 0 || tensor.size(dimension) == 1
               ? shared(tensor, axis)
               : part_under(tensor, axis, cut.along(dimension));
  }
  // Of the arguments from `first` on.
  void share_from(std::size_t first) const;

  bool draws_random_numbers() const;
  // Once the arguments are parts.
  void run() const;
  // The same, and makes each result the part of a tensor with a dimension of that `size`.
  void run_and_wrap(const Cut& cut, std::int64_t size) const;
  // In place of run().
  void answer(c10::IValue result) const {
    torch::jit::drop(stack, op.schema().arguments().size());
    stack.push_back(std::move(result));
  }
};

}  // namespace lockstep::internal
