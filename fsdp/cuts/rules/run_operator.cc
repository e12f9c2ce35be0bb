#include "lockstep/fsdp/cuts/rules/run_operator.h"

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include <ATen/ExpandUtils.h>
#include <ATen/ops/empty_strided.h>
#include "lockstep/collectives/error.h"
#include "lockstep/fsdp/cuts/aliases.h"
#include "lockstep/fsdp/cuts/rules/rules.h"
#include "lockstep/fsdp/libtorch/links.h"
#include "lockstep/fsdp/libtorch/tensor_arguments.h"

namespace lockstep::internal {
namespace {

AxisRef outermost_axis(std::span<const c10::IValue> arguments) {
  const AxisRef* found = nullptr;
  for (const c10::IValue& argument : arguments) {
    for_each_tensor(argument, [&](const at::Tensor& tensor) {
      const CutTensor* own = CutTensor::of(tensor);
      if (own != nullptr && (found == nullptr || own->axis->kind() > (*found)->kind()))
        found = &own->axis;
    });
  }
  return *found;
}

// A view of a mirror is whole already. Returns whether any argument is left that is cut.
bool unwrap_mirrored(const CutCall& call) {
  bool has_cut = false;
  for (c10::IValue& argument : call.arguments()) {
    bool has_mirrored = false;
    for_each_tensor(argument, [&](const at::Tensor& tensor) {
      if (const CutTensor* own = CutTensor::on(*call.axis, tensor))
        (own->cut ? has_cut : has_mirrored) = true;
    });
    if (!has_mirrored) continue;
    argument = map_tensors(argument, [&](const at::Tensor& tensor) {
      return CutTensor::on(*call.axis, tensor) != nullptr && !call.cut_of(tensor) ? part_of(tensor)
                                                                                  : tensor;
    });
  }
  return has_cut;
}

bool follows_rule(const CutCall& call) {
  const Rule rule = rule_for(call.op);
  return rule != nullptr && rule(call);
}

// Calls `gather`, and reports what that has moved.
template <typename Gather>
void report(const CutCall& call, const Gather& gather) {
  const std::int64_t before = call.axis->traffic_bytes;
  gather();
  call.axis->note_gathered_for(call.op.schema().name(), call.axis->traffic_bytes - before);
}

// Teammates may disagree about such a tensor's strides.
bool has_thin_cut(const at::Tensor& tensor) {
  const CutTensor* own = CutTensor::of(tensor);
  return own != nullptr && (own->is_thin() || has_thin_cut(own->part));
}

// The whole is laid out in memory as the tensor claims to be, since many operators pass their
// input's layout on to their result.
at::Tensor gather_in_order(const at::Tensor& tensor, const TeamAxis& axis) {
  at::Tensor whole = whole_along(tensor, axis);
  if (whole.is_same(tensor) || tensor.is_contiguous() || has_thin_cut(tensor)) return whole;
  const std::vector<std::int64_t> strides =
      at::infer_dense_strides(tensor.sizes(), tensor.strides());
  if (whole.strides().equals(strides)) return whole;
  return whole.new_empty_strided(tensor.sizes(), strides).copy_(whole);
}

void gather_arguments(const CutCall& call) {
  report(call, [&] {
    std::vector<std::pair<at::Tensor, at::Tensor>> gathered;
    for (c10::IValue& argument : call.arguments()) {
      argument = map_tensors(argument, [&](const at::Tensor& tensor) {
        for (const auto& [cut, whole] : gathered) {
          if (cut.is_same(tensor)) return whole;
        }
        return gathered.emplace_back(tensor, gather_in_order(tensor, *call.axis)).second;
      });
    }
  });
}

// Where a write to the tensor ends up.
const c10::StorageImpl* memory_of(const at::Tensor& tensor) {
  const CutTensor* own = CutTensor::of(tensor);
  return own == nullptr ? tensor.storage().unsafeGetStorageImpl()
                        : memory_of(own->mirror ? own->mirror->base : own->part);
}

// With each element once, so that a mirror repeats what an expanded tensor does.
at::Tensor unexpanded(at::Tensor tensor) {
  for (std::int64_t i = 0; i < tensor.dim(); ++i) {
    if (tensor.stride(i) == 0 && tensor.size(i) > 1 && i != CutTensor::of(tensor)->cut->dimension)
      tensor = tensor.narrow(i, 0, 1);
  }
  return tensor;
}

// The operator's results for `twin`, a whole tensor with no values.
std::vector<at::Tensor> results_on_meta(const CutCall& call, const at::Tensor& twin) {
  torch::jit::Stack stack(call.arguments().begin(), call.arguments().end());
  stack[0] = twin;
  call.op.callBoxed(stack);
  std::vector<at::Tensor> results;
  for_each_tensor(stack[0], [&](const at::Tensor& each) { results.push_back(each); });
  return results;
}

bool views_by_rule(const CutCall& call) {
  at::Tensor base = call.tensor(0);
  const CutTensor& own = *CutTensor::of(base);
  if (!own.cut) return false;
  const at::Tensor twin = own.is_thin() && call.name() != "to"
                              ? at::empty_strided(base.sizes(), base.strides(), at::kMeta)
                              : at::Tensor();
  const std::vector<at::Tensor> exact =
      twin.defined() ? results_on_meta(call, twin) : std::vector<at::Tensor>();
  if (!follows_rule(call)) return false;
  auto expected = exact.begin();
  c10::IValue& results = call.results()[0];
  results = map_tensors(results, [&](at::Tensor result) {
    const bool is_copy = twin.defined() && !expected->is_alias_of(twin);
    if (is_copy && memory_of(result) == memory_of(base))
      result = result.clone(at::MemoryFormat::Contiguous);
    if (twin.defined()) {
      CutTensor::of(result)->set_sizes_and_strides(expected->sizes(), expected->strides());
      ++expected;
    }
    if (CutTensor::of(result)->part.is_same(own.part)) return base;
    if (memory_of(result) == memory_of(base)) note_view(result, base);
    return result;
  });
  return true;
}

// Or an operator that may return one, as reshape and `to` do.
void view(const CutCall& call) {
  if (views_by_rule(call)) return;
  const at::Tensor base = call.tensor(0);
  const CutTensor& own = *CutTensor::of(base);
  std::shared_ptr<Mirror> mirror = own.mirror;
  if (own.cut) report(call, [&] { mirror = make_mirror(unexpanded(base)); });
  call.arguments()[0] = own.cut ? mirror->whole.expand(base.sizes()) : part_of(base);
  call.op.callBoxed(call.stack);
  for (c10::IValue& result : call.results()) {
    result = map_tensors(result, [&](const at::Tensor& whole) {
      if (memory_of(whole) != memory_of(mirror->whole)) return whole;
      at::Tensor wrapped = wrap(whole, call.axis, std::nullopt, 0);
      CutTensor::of(wrapped)->mirror = mirror;
      note_view(wrapped, base);
      return wrapped;
    });
  }
}

void write(const CutCall& call, const OperatorTraits& traits) {
  std::vector<at::Tensor> targets;
  for (const std::size_t i : traits.written) {
    for_each_tensor(call.arguments()[i], [&](const at::Tensor& tensor) {
      CutTensor* own = CutTensor::on(*call.axis, tensor);
      if (own == nullptr) return;
      TORCH_CHECK(!is_recorded(tensor) || !tensor.is_leaf(),
                  "a leaf Variable that requires grad is being used in an in-place operation.");
      // From here on the part has the history that the write continues.
      own->part = part_of(tensor);
      if (is_recorded(tensor)) follow_part(tensor);
      targets.push_back(tensor);
    });
  }
  const torch::jit::Stack given(call.arguments().begin(), call.arguments().end());
  if (!unwrap_mirrored(call)) {
    call.op.callBoxed(call.stack);
  } else if (rule_for(call.op) != run_elementwise || !run_elementwise(call)) {
    gather_arguments(call);
    std::vector<std::pair<at::Tensor, at::Tensor>> stand_ins;
    for (const std::size_t i : traits.written) {
      std::vector<at::Tensor> wholes;
      for_each_tensor(call.arguments()[i],
                      [&](const at::Tensor& whole) { wholes.push_back(whole); });
      auto whole = wholes.begin();
      for_each_tensor(given[i],
                      [&](const at::Tensor& tensor) { stand_ins.emplace_back(tensor, *whole++); });
    }
    call.op.callBoxed(call.stack);
    for (const auto& [tensor, whole] : stand_ins) {
      const std::optional<Cut> cut = call.cut_of(tensor);
      if (cut && whole.sizes() != tensor.sizes())
        throw Error("an operator cannot resize a tensor that is cut over a team");
      if (cut) part_of(tensor).copy_(part_under(whole, call.axis, *cut));
    }
  }
  for (const at::Tensor& target : targets) spread_write(target);
  // What an operator returns of its arguments, it returns in their order.
  const std::span<c10::IValue> results = call.results();
  for (std::size_t i = 0; i < std::min(results.size(), traits.written.size()); ++i) {
    if (call.op.schema().returns()[i].alias_info() != nullptr)
      results[i] = given[traits.written[i]];
  }
}

// As the operator of the same name without its underscore, whose result the tensor then becomes.
void reshape_in_place(const CutCall& call) {
  const at::Tensor tensor = call.tensor(0);
  const c10::FunctionSchema& schema = call.op.schema();
  const std::string_view name = call.name();
  const bool is_view =
      name == "squeeze_" || name == "unsqueeze_" || name == "t_" || name == "transpose_";
  if (!is_view || CutTensor::on(*call.axis, tensor) == nullptr) {
    throw Error(schema.name() +
                " cannot be used on a tensor that is cut over a team. Use an operator that returns "
                "a new tensor, or lockstep::whole");
  }
  // A mirror must keep its base as it was.
  const at::Tensor before = tensor.alias();
  call.arguments()[0] = before;
  const std::string plain = schema.name().substr(0, schema.name().size() - 1);
  c10::Dispatcher::singleton()
      .findSchemaOrThrow(plain.c_str(),
                         name == "transpose_" ? "int" : schema.overload_name().c_str())
      .callBoxed(call.stack);
  for (const auto& each : CutTensor::of(tensor)->aliases->mirrors) {
    if (const auto mirror = each.lock(); mirror && mirror->base.is_same(tensor))
      mirror->base = before;
  }
  CutTensor::of(tensor)->become(*CutTensor::of(call.results()[0].toTensor()));
  follow_part(tensor);
  call.results()[0] = tensor;
}

}  // namespace

void run_on_cut_tensors(const c10::OperatorHandle& op, const OperatorTraits& traits,
                        torch::jit::Stack& stack) {
  const NamedOperator named(op.schema().name());
  const CutCall call{op, stack,
                     outermost_axis(std::span(stack).last(op.schema().arguments().size()))};
  if (traits.kind == OperatorTraits::Kind::kReshapes || call.name() == "detach_") {
    reshape_in_place(call);
  } else if (!traits.written.empty()) {
    write(call, traits);
  } else if (traits.kind == OperatorTraits::Kind::kNeedsNoBytes &&
             CutTensor::on(*call.axis, call.tensor(0)) != nullptr) {
    view(call);
  } else if (!unwrap_mirrored(call)) {
    op.callBoxed(stack);
  } else if (!follows_rule(call)) {
    gather_arguments(call);
    op.callBoxed(stack);
  }
}

}  // namespace lockstep::internal
