#include "lockstep/fsdp/deferred/skipping.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include "lockstep/fsdp/libtorch/random_fill.h"
#include "lockstep/fsdp/libtorch/tensor_arguments.h"

namespace lockstep::internal {
namespace {

// Whether replaying it would draw random numbers. Anything else is cheap, and is left to run, so
// that the constructor can still take its pointer.
bool draws(const Lineage& lineage) {
  return lineage.step && (lineage.step->op.hasTag(at::Tag::nondeterministic_seeded) ||
                          std::ranges::any_of(lineage.step->inputs, [](const LineageInput& input) {
                            return draws(input.lineage);
                          }));
}

// The meta device gives its shape. Undefined if that fails, and the real operator must say why.
at::Tensor uninitialised_result(const c10::OperatorHandle& op,
                                std::span<const c10::IValue> arguments) {
  std::vector<c10::IValue> stack;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const c10::IValue& argument = arguments[i];
    if (argument.isDevice() && !argument.toDevice().is_cpu()) return {};
    stack.push_back(op.schema().arguments()[i].name() == "device"
                        ? c10::Device(c10::kMeta)
                        : map_tensors(argument, [](const at::Tensor& tensor) {
                            return tensor.dim() == 0
                                       ? tensor
                                       : at::empty_strided(tensor.sizes(), tensor.strides(),
                                                           tensor.options().device(c10::kMeta));
                          }));
  }
  try {
    op.callBoxed(stack);
  } catch (const c10::Error&) {
    return {};
  }
  const at::Tensor& shaped = stack.back().toTensor();
  return at::empty_strided(shaped.sizes(), shaped.strides(), shaped.scalar_type());
}

// These draw what normal_ and uniform_ do.
at::Tensor skip_random_factory(const LineageStep& step, std::span<const c10::IValue> arguments) {
  at::Tensor result = uninitialised_result(step.op, arguments);
  if (!result.defined() || result.nbytes() < kSmallestDeferred) return {};
  const c10::OperatorHandle fill = c10::Dispatcher::singleton().findSchemaOrThrow(
      step.op.schema().name() == "aten::randn" ? "aten::normal_" : "aten::uniform_", "");
  const std::array<c10::IValue, 4> filling{result, 0.0, 1.0, c10::IValue()};
  return skip_random_fill(fill, filling, step.generator) ? result : at::Tensor();
}

}  // namespace

at::Tensor skip_operator(const LineageStep& step, std::span<const c10::IValue> arguments,
                         bool writes) {
  const std::string& name = step.op.schema().name();
  if (step.op.schema().returns().size() != 1 || (writes && step.written_input != 0)) return {};
  if (!writes && (name == "aten::randn" || name == "aten::rand"))
    return skip_random_factory(step, arguments);
  if (step.op.hasTag(at::Tag::nondeterministic_seeded)) {
    return writes && skip_random_fill(step.op, arguments, step.generator)
               ? arguments.front().toTensor()
               : at::Tensor();
  }

  constexpr std::array kElementwise{"aten::_to_copy", "aten::clone", "aten::copy_", "aten::fill_",
                                    "aten::zero_"};
  const bool is_elementwise =
      step.op.hasTag(at::Tag::pointwise) || std::ranges::count(kElementwise, name) > 0;
  if (!is_elementwise || std::ranges::none_of(step.inputs, [](const LineageInput& input) {
        return draws(input.lineage);
      }))
    return {};
  at::Tensor result = uninitialised_result(step.op, arguments);
  if (!result.defined()) return {};
  if (writes) return arguments.front().toTensor();
  return result.nbytes() < kSmallestDeferred ? at::Tensor() : result;
}

}  // namespace lockstep::internal
