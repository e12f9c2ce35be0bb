// How a storage's contents were made, in a form that can be run again to the same bits.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <memory>
#include <optional>
#include <vector>

namespace lockstep::internal {

struct RecipeStep;

// The storage behind a result of `step`, or behind the input that it writes. With no step, contents
// that do not matter.
struct Recipe {
  std::shared_ptr<const RecipeStep> step{};
  std::optional<std::size_t> result{};
};

// A tensor argument: a small one by value, or else a view of what a recipe makes.
struct RecipeInput {
  static RecipeInput by_value(const at::Tensor& tensor);
  static RecipeInput by_recipe(const at::Tensor& view, Recipe recipe);

  at::Tensor value{};
  Recipe recipe{};
  std::size_t storage_bytes = 0;
  at::ScalarType dtype{};
  std::vector<std::int64_t> sizes{};
  std::vector<std::int64_t> strides{};
  std::int64_t offset = 0;
};

struct RecipeStep {
  // Call it before the operator runs. `inputs` stand for the tensors in `arguments`, in order.
  RecipeStep(c10::OperatorHandle op, c10::ArrayRef<c10::IValue> arguments,
             std::vector<RecipeInput> inputs, std::size_t written_input);

  c10::OperatorHandle op;
  std::vector<c10::IValue> arguments;  // With a dummy for each tensor.
  std::vector<RecipeInput> inputs;
  std::size_t written_input;
  at::Generator generator;
  at::Tensor generator_state;
  caffe2::TypeMeta default_dtype;
  int cost = 1;  // The operators that replaying it runs.
};

// Leaves the random generators as they were.
c10::Storage replay(const Recipe& recipe, std::size_t bytes);

}  // namespace lockstep::internal
