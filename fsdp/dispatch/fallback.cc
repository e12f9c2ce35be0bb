// C++ modules have no forward hooks, so the dispatcher pages parameters in: this fallback sees
// every operator that is given a paged tensor, in forward and in backward. Each case that is not
// simply "gather, then run" is one in which ordinary libtorch code would otherwise crash or
// silently do nothing.

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/stack.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include <span>
#include <vector>

#include <algorithm>
#include "absl/base/no_destructor.h"
#include "lockstep/fsdp/cuts/cut_tensor.h"
#include "lockstep/fsdp/cuts/moves.h"
#include "lockstep/fsdp/cuts/rules/run_operator.h"
#include "lockstep/fsdp/deferred/recorder.h"
#include "lockstep/fsdp/dispatch/adaptation.h"
#include "lockstep/fsdp/dispatch/casts.h"
#include "lockstep/fsdp/dispatch/cut_parameters.h"
#include "lockstep/fsdp/dispatch/embedding_shortcut.h"
#include "lockstep/fsdp/dispatch/fp8_product.h"
#include "lockstep/fsdp/dispatch/late_product.h"
#include "lockstep/fsdp/dispatch/parameter_write.h"
#include "lockstep/fsdp/dispatch/pins.h"
#include "lockstep/fsdp/dispatch/plain_reads.h"
#include "lockstep/fsdp/dispatch/set_data.h"
#include "lockstep/fsdp/libtorch/autograd_bridge.h"
#include "lockstep/fsdp/libtorch/cudnn.h"
#include "lockstep/fsdp/libtorch/links.h"
#include "lockstep/fsdp/libtorch/operator_traits.h"
#include "lockstep/fsdp/libtorch/tensor_arguments.h"
#include "lockstep/fsdp/recomputation/segment.h"
#include "lockstep/fsdp/recomputation/write_log.h"

namespace lockstep::internal {
namespace {

using Kind = OperatorTraits::Kind;
using torch::jit::Stack;

// One call of an operator. Its arguments are on top of the stack, and its results replace them.
struct Call {
  const c10::OperatorHandle& op;
  c10::DispatchKeySet keys;
  Stack& stack;

  std::span<c10::IValue> arguments() const { return top(op.schema().arguments().size()); }
  std::span<c10::IValue> results() const { return top(op.schema().returns().size()); }
  std::span<c10::IValue> top(std::size_t count) const { return std::span(stack).last(count); }
  void run() const {
    op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kPagingKey),
                       &stack);
  }
  // In place of run().
  template <typename... Results>
  void answer(const Results&... results) const {
    torch::jit::drop(stack, op.schema().arguments().size());
    torch::jit::push(stack, results...);
  }
};

// That of the first parameter that the operator is given.
const MixedPrecisionPolicy& policy_of(const Pins& pins) {
  static const absl::NoDestructor<MixedPrecisionPolicy> none;
  if (pins.groups().empty()) return *none;
  const auto& [model, units] = pins.groups().front();
  return model->settings.units[units.front()].precision;
}

void gather_and_run(const Call& call, const OperatorTraits& traits) {
  const std::span<c10::IValue> arguments = call.arguments();
  const std::vector<ParameterWrite> writes = divert_writes(traits, arguments);
  {
    Pins pins;
    for (const c10::IValue& argument : arguments) {
      for_each_tensor(argument, [&](const at::Tensor& tensor) {
        if (is_paged(tensor)) pins.add(tensor);
      });
    }
    // A write to a parameter works on the frozen values.
    Adaptation adaptation(traits, writes.empty() ? arguments : arguments.first(0), &pins);
    pins.acquire(Pins::Purpose::kOperator);
    const c10::impl::ExcludeDispatchKeyGuard inner_operators_need_no_paging(kPagingKey);
    adaptation.replace_weights(arguments);
    const OperatorCasts casts(policy_of(pins), traits, arguments);
    adaptation.note_input(arguments);
    if (traits.kind == Kind::kEmbedding) {
      const EmbeddingShortcut shortcut(arguments);
      call.run();
      shortcut.attach_to(call.results()[0].toTensor());
    } else if (traits.kind == Kind::kRecurrent) {
      const NoPackingAdvice quiet;
      call.run();
    } else if (const at::Tensor result = run_in_fp8(traits, arguments); result.defined()) {
      call.answer(result);
    } else {
      call.run();
    }
    adaptation.add_to_result(call.results());
    casts.cast_results(call.results());
  }
  for (const ParameterWrite& write : writes) {
    if (!WriteLog::is_repeating()) write.commit();
    for (c10::IValue& result : call.results()) {
      if (result.isTensor() && result.toTensor().is_same(write.stand_in())) result = write.target();
    }
  }
}

template <typename Test>
bool has_any(std::span<const c10::IValue> arguments, const Test& test) {
  bool found = false;
  for (const c10::IValue& argument : arguments)
    for_each_tensor(argument, [&](const at::Tensor& tensor) { found = found || test(tensor); });
  return found;
}

bool is_cut(const at::Tensor& tensor) { return CutTensor::of(tensor) != nullptr; }

// For operators that are given a cut tensor or a cut parameter.
void run_on_team(const Call& call, const OperatorTraits& traits) {
  const std::span<c10::IValue> arguments = call.arguments();
  const bool writes_parameter = std::ranges::any_of(
      traits.written, [&](std::size_t i) { return has_any(arguments.subspan(i, 1), is_paged); });
  // LoRA comes first, so that its own products are cut as the layer's is.
  Adaptation adaptation(traits, writes_parameter ? arguments.first(0) : arguments,
                        /*pins=*/nullptr);
  const Adaptation::Pause inner_operators;
  adaptation.replace_weights(arguments);
  adaptation.note_input(arguments);
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (writes_parameter && std::ranges::count(traits.written, i) > 0) continue;
    arguments[i] = map_tensors(arguments[i], [&](const at::Tensor& tensor) {
      if (!stands_for_whole(tensor)) return writes_parameter ? make_whole(tensor) : tensor;
      const bool copies_values = traits.overwrites && !is_recorded(tensor) && !current_graph_task();
      if (writes_parameter || copies_values) return masters_behind(tensor).second;
      if (is_spread(tensor) && !is_recorded(tensor))
        return masters_behind(tensor).second.to(tensor.scalar_type());
      return as_cut_tensor(tensor);
    });
  }
  if (has_any(arguments, is_cut)) {
    run_on_cut_tensors(call.op, traits, call.stack);
  } else {
    gather_and_run(call, traits);
  }
  adaptation.add_to_result(call.results());
}

// Given all parameters at once, the operator would gather the whole model.
void run_item_by_item(const Call& call) {
  const c10::FunctionSchema& schema = call.op.schema();
  const Stack arguments = torch::jit::pop(call.stack, schema.arguments().size());
  const std::size_t count = arguments.front().toListRef().size();
  std::vector<std::vector<at::Tensor>> results(schema.returns().size());
  for (std::size_t item = 0; item < count; ++item) {
    Stack one = arguments;
    for (std::size_t i = 0; i < one.size(); ++i) {
      if (one[i].isList()) {
        TORCH_CHECK(one[i].toListRef().size() == count, schema.name(),
                    " needs lists of one length");
        c10::impl::GenericList list(one[i].toList().elementType());
        list.push_back(one[i].toListRef()[item]);
        one[i] = list;
      } else if (one[i].isTensor() && schema.arguments()[i].name() == "scalars") {
        one[i] = one[i].toTensor().narrow(0, static_cast<std::int64_t>(item), 1);
      }
    }
    call.op.callBoxed(one);
    for (std::size_t i = 0; i < results.size(); ++i) results[i].push_back(one[i].toTensorList()[0]);
  }
  for (const std::vector<at::Tensor>& result : results) call.stack.emplace_back(result);
}

// Pointing the parameter elsewhere would take it out of its unit, so the values are copied.
void set_by_copying(const Call& call) {
  const std::span<c10::IValue> arguments = call.arguments();
  const at::Tensor& target = arguments[0].toTensor();
  if (arguments.size() != 2 || !arguments[1].isTensor() || !is_paged(target)) {
    throw Error("set_ cannot be used with a sharded parameter's memory; use copy_ or clone()");
  }
  const at::Tensor& source = arguments[1].toTensor();
  if (source.sizes() != target.sizes()) {
    throw Error(c10::str("a sharded parameter of shape ", target.sizes(),
                         " cannot take values of shape ", source.sizes()));
  }
  target.copy_(source);
  call.stack.pop_back();
}

// A view may change its shape, but a parameter's is part of the layout.
void reshape_in_place(const Call& call) {
  const at::Tensor& tensor = call.arguments()[0].toTensor();
  if (is_paged(tensor) && PagedStorage::of(tensor).model()->layout.find(tensor)) {
    throw Error(
        "a sharded parameter cannot change its shape or strides; do that before fully_shard");
  }
  call.run();
}

// Module::zero_grad(false) does this. Returns false if `tensor` is no placeholder.
bool zero_placeholder(const at::Tensor& tensor) {
  const PagedStorage& storage = PagedStorage::of(tensor);
  if (storage.flat() != PagedStorage::kPlaceholders) return false;
  const std::shared_ptr<PagedModel> model = storage.model();
  const Runtime::Lock lock(model->runtime);
  model->placeholders->note_zeroed(tensor);
  return true;
}

// Inside deferred_init, every operator comes here.
void record(const Call& call, const OperatorTraits& traits) {
  if (traits.kind == Kind::kNeedsNoBytes || traits.kind == Kind::kSetData ||
      traits.kind == Kind::kSet || traits.kind == Kind::kRecordStream) {
    call.run();
  } else {
    record_operator(call.op, call.stack, [&] { call.run(); });
  }
}

void page(const Call& call, const OperatorTraits& traits) {
  const std::span<c10::IValue> arguments = call.arguments();
  const bool has_cut = has_any(arguments, is_cut);
  for (const c10::IValue& argument : arguments) {
    for_each_tensor(argument, [](const at::Tensor& tensor) {
      if (is_paged(tensor)) refuse_outdated(tensor);
    });
  }
  switch (traits.kind) {
    case Kind::kSetData:
      prepare_set_data(arguments[0].toTensor(), arguments[1].toTensor());
      call.run();
      return;
    case Kind::kNeedsNoBytes:
      if (has_cut) break;
      call.run();
      return;
    case Kind::kReshapes:
      if (has_cut) break;
      reshape_in_place(call);
      return;
    case Kind::kSet:
      if (has_cut)
        throw Error("set_ cannot be used with a tensor that is cut over a team; use copy_");
      set_by_copying(call);
      return;
    case Kind::kLazyClone:  // Copy-on-write would share the memory of a unit that will be evicted.
      arguments[0] = arguments[0].toTensor().clone();
      return;
    case Kind::kRenormalise:
      throw Error(
          "a sharded embedding cannot use max_norm: each rank's forward would rewrite different "
          "rows of the weight. Renormalise after each step instead");
    case Kind::kZero:
      if (!has_cut && zero_placeholder(arguments[0].toTensor())) return;
      break;
    case Kind::kForeach:
      if (!arguments[0].isList() || arguments[0].toListRef().size() < 2) break;
      run_item_by_item(call);
      return;
    case Kind::kRecordStream:  // The pager follows the caller's stream by itself.
      call.answer();
      return;
    case Kind::kAskCudnn:  // Packing would take the weights out of their flat.
      call.answer(false);
      return;
    case Kind::kPackForCudnn:
      call.answer(at::empty({0}, arguments[0].toTensorList().get(0).options()));
      return;
    case Kind::kEmbedding:
    case Kind::kRecurrent:
    case Kind::kOrdinary:
      break;
  }
  if (has_any(arguments, is_paged)) fetch_for_plain_read(traits, arguments);
  if (has_cut || has_any(arguments, stands_for_whole)) {
    run_on_team(call, traits);
  } else if (const at::Tensor result = run_with_late_weight(traits, arguments); result.defined()) {
    call.answer(result);
  } else {
    gather_and_run(call, traits);
  }
}

void intercept(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  const Call call{op, keys, *stack};
  const OperatorTraits& traits = traits_of(op);
  const bool needs_paging = has_any(
      call.arguments(), [](const at::Tensor& tensor) { return tensor.key_set().has(kPagingKey); });
  if (is_recording() && !needs_paging) {
    record(call, traits);
    return;
  }
  const Unobserved inner_operators;
  const auto run = [&] { needs_paging ? page(call, traits) : call.run(); };
  if (inner_operators.was_observed()) {
    Segment::observe(op, traits, *stack, run);
  } else {
    run();
  }
}

}  // namespace

TORCH_LIBRARY_IMPL(_, DeferredInit, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&intercept>());
}

}  // namespace lockstep::internal
