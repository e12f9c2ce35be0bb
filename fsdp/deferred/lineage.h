// How a storage's contents were made, in a form that can be run again to the same bits.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace lockstep::internal {

struct LineageStep;

// The storage behind a result of `step`, or behind the input that it writes. With no step, contents
// that do not matter.
struct Lineage {
  std::shared_ptr<const LineageStep> step{};
  std::optional<std::size_t> result{};

  bool is_for_load() const;
};

// A tensor argument: a small one by value, or else a view of what a lineage makes.
struct LineageInput {
  static LineageInput by_value(const at::Tensor& tensor);
  static LineageInput by_lineage(const at::Tensor& view, Lineage lineage);

  at::Tensor value{};
  Lineage lineage{};
  std::size_t storage_bytes = 0;
  at::ScalarType dtype{};
  std::vector<std::int64_t> sizes{};
  std::vector<std::int64_t> strides{};
  std::int64_t offset = 0;
};

struct LineageStep {
  // Call it before the operator runs. `inputs` stand for the tensors in `arguments`, in order.
  LineageStep(c10::OperatorHandle op, c10::ArrayRef<c10::IValue> arguments,
              std::vector<LineageInput> inputs, std::size_t written_input);

  c10::OperatorHandle op;
  std::vector<c10::IValue> arguments;  // With a dummy for each tensor.
  std::vector<LineageInput> inputs;
  std::size_t written_input;
  at::Generator generator;
  at::Tensor generator_state;
  caffe2::TypeMeta default_dtype;
  bool is_for_load = false;  // It was recorded by deferred_load.
  int cost = 1;              // The operators that replaying it runs.
};

// Leaves the random generators as they were.
c10::Storage replay(const Lineage& lineage, std::size_t bytes);
at::Tensor replay(const LineageInput& input);

// Two inputs with the same outline differ only in their random numbers, which these states decide.
std::string outline_of(const LineageInput& input);
std::vector<std::string> random_states_of(const LineageInput& input);
LineageInput with_random_states(const LineageInput& input, std::span<const std::string> states);

}  // namespace lockstep::internal
