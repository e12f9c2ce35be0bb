#include <ATen/ops/empty.h>
#include <algorithm>

#include <ATen/ExpandUtils.h>
#include "lockstep/fsdp/cuts/rules/rules.h"
#include "lockstep/fsdp/libtorch/tensor_arguments.h"

namespace lockstep::internal {
namespace {

bool suits_parts(const CutCall& call) {
  // Such as `where` with one argument, or `to` with a tensor that only stands for its options.
  if (call.op.schema().returns().size() != 1 ||
      call.op.schema().returns()[0].type()->kind() != c10::TypeKind::TensorType)
    return false;
  if (call.name() == "to" && call.find("other") != nullptr) return false;
  return std::ranges::none_of(call.arguments(),
                              [&](const c10::IValue& argument) {
                                const bool leaves_device =
                                    argument.isDevice() &&
                                    argument.toDevice().type() != call.tensor(0).device().type();
                                return leaves_device || argument.isGenerator();
                              }) &&
         (call.op.schema().arguments().empty() || !call.op.schema().arguments().back().is_out());
}

}  // namespace

bool run_elementwise(const CutCall& call) {
  if (!suits_parts(call)) return false;
  const bool writes = call.op.schema().is_mutable();
  // Operands line up from the right.
  std::int64_t dimensions = 0;
  at::Tensor leader;
  for (const c10::IValue& argument : call.arguments()) {
    if (!argument.isTensor() || !argument.toTensor().defined()) continue;
    dimensions = std::max(dimensions, argument.toTensor().dim());
    if (!leader.defined() && call.cut_of(argument.toTensor())) leader = argument.toTensor();
  }
  if (writes && !leader.is_same(call.tensor(0))) return false;
  const Cut cut = *call.cut_of(leader);
  const std::int64_t from_end = leader.dim() - cut.dimension;
  const std::int64_t size = leader.size(cut.dimension);
  for (const c10::IValue& argument : call.arguments()) {
    const at::Tensor each = argument.isTensor() ? argument.toTensor() : at::Tensor();
    // The operator itself says what is wrong with them.
    if (each.defined() && each.dim() >= from_end && each.size(-from_end) != size &&
        each.size(-from_end) != 1)
      return false;
  }
  for (c10::IValue& argument : call.arguments()) {
    argument = map_tensors(argument, [&](const at::Tensor& each) {
      return call.operand(each, cut, each.dim() - from_end);
    });
  }
  if (writes) {
    call.run();
    return true;
  }
  const c10::IValue* format = call.find("memory_format");
  const bool keeps_order = format == nullptr || format->isNone() ||
                           format->toMemoryFormat() == at::MemoryFormat::Preserve;
  call.run_and_wrap(cut.along(dimensions - from_end), size);
  if (CutTensor& result = *CutTensor::of(call.results()[0].toTensor());
      result.is_thin() && result.sizes() == leader.sizes() && keeps_order)
    result.set_sizes_and_strides(leader.sizes(),
                                 at::infer_dense_strides(leader.sizes(), leader.strides()));
  return true;
}

bool run_for_options(const CutCall& call) {
  if (call.name() == "type_as") {
    call.answer(call.tensor(0).to(call.tensor(1).options()));
    return true;
  }
  call.arguments()[0] = at::empty({0}, call.tensor(0).options());
  call.run();
  return true;
}

bool run_norm(const CutCall& call) {
  const at::Tensor input = call.tensor(0);
  const std::optional<Cut> cut = call.cut_of(input);
  const c10::IValue* shape = call.find("normalized_shape");
  const std::int64_t normalised = shape != nullptr ? std::ssize(shape->toListRef()) : 1;
  if (!cut || cut->dimension >= input.dim() - normalised) return false;
  call.arguments()[0] = part_of(input);
  call.share_from(1);
  call.run_and_wrap(*cut, input.size(cut->dimension));
  return true;
}

bool run_rope(const CutCall& call) {
  const at::Tensor input = call.tensor(0);
  const std::optional<Cut> cut = call.cut_of(input);
  if (!cut || cut->dimension == 3) return false;
  call.arguments()[0] = part_of(input);
  for (const std::size_t i : {1, 2}) {
    // The angles have no heads, and may have no batch.
    call.arguments()[i] = call.operand(
        call.tensor(i), *cut, cut->dimension == 2 ? -1 : cut->dimension + call.tensor(i).dim() - 3);
  }
  call.run_and_wrap(*cut, input.size(cut->dimension));
  return true;
}

// MultiheadAttention asks this of its inputs.
bool run_equal(const CutCall& call) {
  const at::Tensor a = call.tensor(0).detach();
  const at::Tensor b = call.tensor(1).detach();
  if (a.sizes() != b.sizes()) {
    call.answer(false);
    return true;
  }
  const Cut cut = *call.cut_of(call.cut_of(a) ? a : b);
  const at::Tensor differences =
      part_under(a, call.axis, cut).ne(part_under(b, call.axis, cut)).sum();
  call.answer(summed(differences, call.axis, /*is_spare=*/true).item<std::int64_t>() == 0);
  return true;
}

}  // namespace lockstep::internal
