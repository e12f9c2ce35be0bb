#include "lockstep/fsdp/recipe.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>
#include <c10/core/DefaultDtype.h>

#include <utility>

#include "absl/cleanup/cleanup.h"
#include "lockstep/fsdp/tensor_arguments.h"

namespace lockstep::internal {
namespace {

at::Generator generator_in(c10::ArrayRef<c10::IValue> arguments) {
  for (const c10::IValue& argument : arguments) {
    if (argument.isGenerator() && argument.toGenerator().defined()) return argument.toGenerator();
  }
  return at::detail::getDefaultCPUGenerator();
}

at::Tensor make(const RecipeInput& input) {
  if (input.value.defined()) return input.value;
  return at::empty({0}, input.dtype)
      .set_(replay(input.recipe, input.storage_bytes), input.offset, input.sizes, input.strides);
}

}  // namespace

RecipeInput RecipeInput::by_value(const at::Tensor& tensor) {
  // A number that libtorch wrapped promotes differently from a tensor, and cannot change.
  const bool is_number = tensor.unsafeGetTensorImpl()->is_wrapped_number();
  return {.value = is_number ? tensor : tensor.detach().clone()};
}

RecipeInput RecipeInput::by_recipe(const at::Tensor& view, Recipe recipe) {
  return {.recipe = std::move(recipe),
          .storage_bytes = view.storage().nbytes(),
          .dtype = view.scalar_type(),
          .sizes = view.sizes().vec(),
          .strides = view.strides().vec(),
          .offset = view.storage_offset()};
}

RecipeStep::RecipeStep(c10::OperatorHandle op, c10::ArrayRef<c10::IValue> arguments,
                       std::vector<RecipeInput> inputs, std::size_t written_input)
    : op(std::move(op)),
      inputs(std::move(inputs)),
      written_input(written_input),
      generator(generator_in(arguments)),
      generator_state(generator.get_state()),
      default_dtype(c10::get_default_dtype()) {
  for (const c10::IValue& argument : arguments) {
    this->arguments.push_back(
        map_tensors(argument, [](const at::Tensor&) { return at::empty({0}); }));
  }
  for (const RecipeInput& input : this->inputs) {
    if (input.recipe.step) cost += input.recipe.step->cost;
  }
}

c10::Storage replay(const Recipe& recipe, std::size_t bytes) {
  if (!recipe.step) return at::empty({static_cast<std::int64_t>(bytes)}, at::kByte).storage();
  const RecipeStep& step = *recipe.step;
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  std::vector<at::Tensor> tensors;
  std::vector<c10::IValue> stack;
  for (const c10::IValue& argument : step.arguments) {
    stack.push_back(map_tensors(argument, [&](const at::Tensor& /*dummy*/) {
      return tensors.emplace_back(make(step.inputs[tensors.size()]));
    }));
  }
  at::Generator generator = step.generator;
  const absl::Cleanup restore = [&, state = generator.get_state(),
                                 dtype = c10::get_default_dtype()] {
    generator.set_state(state);
    c10::set_default_dtype(dtype);
  };
  generator.set_state(step.generator_state);
  c10::set_default_dtype(step.default_dtype);
  step.op.callBoxed(stack);
  return (recipe.result ? stack[*recipe.result].toTensor() : tensors[step.written_input]).storage();
}

}  // namespace lockstep::internal
