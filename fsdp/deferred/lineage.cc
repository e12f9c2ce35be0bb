#include "lockstep/fsdp/deferred/lineage.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>
#include <c10/core/DefaultDtype.h>

#include <utility>

#include <algorithm>
#include "absl/cleanup/cleanup.h"
#include "lockstep/collectives/network/wire.h"
#include "lockstep/fsdp/libtorch/checksum.h"
#include "lockstep/fsdp/libtorch/tensor_arguments.h"

namespace lockstep::internal {
namespace {

at::Generator generator_in(c10::ArrayRef<c10::IValue> arguments) {
  for (const c10::IValue& argument : arguments) {
    if (argument.isGenerator() && argument.toGenerator().defined()) return argument.toGenerator();
  }
  return at::detail::getDefaultCPUGenerator();
}

// An operator of the user's need not carry the tag.
bool may_draw(const LineageStep& step) {
  return step.op.hasTag(at::Tag::nondeterministic_seeded) ||
         !step.op.schema().name().starts_with("aten::");
}

// Takes the states that it uses off the front.
LineageInput reseed(LineageInput input, std::span<const std::string>& states) {
  if (!input.lineage.step) return input;
  auto step = std::make_shared<LineageStep>(*input.lineage.step);
  if (may_draw(*step)) {
    step->generator_state = at::empty({std::ssize(states.front())}, at::kByte);
    std::ranges::copy(states.front(), static_cast<char*>(step->generator_state.data_ptr()));
    states = states.subspan(1);
  }
  for (LineageInput& each : step->inputs) each = reseed(each, states);
  input.lineage.step = std::move(step);
  return input;
}

}  // namespace

bool Lineage::is_for_load() const { return step && step->is_for_load; }

LineageInput LineageInput::by_value(const at::Tensor& tensor) {
  // A number that libtorch wrapped promotes differently from a tensor, and cannot change.
  const bool is_number = tensor.unsafeGetTensorImpl()->is_wrapped_number();
  return {.value = is_number ? tensor : tensor.detach().clone()};
}

LineageInput LineageInput::by_lineage(const at::Tensor& view, Lineage lineage) {
  return {.lineage = std::move(lineage),
          .storage_bytes = view.storage().nbytes(),
          .dtype = view.scalar_type(),
          .sizes = view.sizes().vec(),
          .strides = view.strides().vec(),
          .offset = view.storage_offset()};
}

LineageStep::LineageStep(c10::OperatorHandle op, c10::ArrayRef<c10::IValue> arguments,
                         std::vector<LineageInput> inputs, std::size_t written_input)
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
  for (const LineageInput& input : this->inputs) {
    if (input.lineage.step) cost += input.lineage.step->cost;
  }
}

c10::Storage replay(const Lineage& lineage, std::size_t bytes) {
  if (!lineage.step) return at::empty({static_cast<std::int64_t>(bytes)}, at::kByte).storage();
  const LineageStep& step = *lineage.step;
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  std::vector<at::Tensor> tensors;
  std::vector<c10::IValue> stack;
  for (const c10::IValue& argument : step.arguments) {
    stack.push_back(map_tensors(argument, [&](const at::Tensor& /*dummy*/) {
      return tensors.emplace_back(replay(step.inputs[tensors.size()]));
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
  return (lineage.result ? stack[*lineage.result].toTensor() : tensors[step.written_input])
      .storage();
}

at::Tensor replay(const LineageInput& input) {
  if (input.value.defined()) return input.value;
  return at::empty({0}, input.dtype)
      .set_(replay(input.lineage, input.storage_bytes), input.offset, input.sizes, input.strides);
}

std::string outline_of(const LineageInput& input) {
  if (input.value.defined()) return encode(checksum_of(input.value));
  std::string outline = encode(input.storage_bytes, input.dtype, input.sizes, input.strides,
                               input.offset, input.lineage.result.value_or(SIZE_MAX));
  if (!input.lineage.step) return outline;
  const LineageStep& step = *input.lineage.step;
  outline += encode(c10::toString(step.op.operator_name()), step.default_dtype.toScalarType(),
                    step.is_for_load);
  for (const c10::IValue& argument : step.arguments) outline += encode(c10::str(argument));
  for (const LineageInput& each : step.inputs) outline += encode(outline_of(each));
  return outline;
}

std::vector<std::string> random_states_of(const LineageInput& input) {
  std::vector<std::string> states;
  if (!input.lineage.step) return states;
  const LineageStep& step = *input.lineage.step;
  if (may_draw(step))
    states.emplace_back(static_cast<const char*>(step.generator_state.const_data_ptr()),
                        step.generator_state.nbytes());
  for (const LineageInput& each : step.inputs) {
    for (std::string& state : random_states_of(each)) states.push_back(std::move(state));
  }
  return states;
}

LineageInput with_random_states(const LineageInput& input, std::span<const std::string> states) {
  return reseed(input, states);
}

}  // namespace lockstep::internal
