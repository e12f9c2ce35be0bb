#include "lockstep/fsdp/dispatch/plain_reads.h"

#include <algorithm>

#include "lockstep/fsdp/dispatch/pins.h"
#include "lockstep/fsdp/dispatch/product.h"
#include "lockstep/fsdp/libtorch/autograd_bridge.h"
#include "lockstep/fsdp/libtorch/links.h"
#include "lockstep/fsdp/libtorch/tensor_arguments.h"

namespace lockstep::internal {

namespace {

bool needs_masters(const std::optional<Viewed>& viewed, const OperatorTraits& traits) {
  if (!viewed) return false;
  const Layout& layout = viewed->model->layout;
  // An operator that writes gets its own from divert_writes.
  return !layout.unit_of(viewed->index).is_here ||
         (layout.flat_of(viewed->index).fp8 == Fp8Scaling::kPerTensor && traits.written.empty() &&
          traits.product == OperatorTraits::Product::kNone && !current_graph_task());
}

at::Tensor fetch(const at::Tensor& view, const OperatorTraits& traits) {
  const bool is_copied = traits.overwrites;
  const std::optional<Viewed> viewed = is_recorded(view) ? std::nullopt : viewed_parameter(view);
  if (!needs_masters(viewed, traits)) return view;
  const Parameter& parameter = viewed->parameter();
  const std::optional<Adapter> adapter = is_copied ? std::nullopt : parameter.adapter;
  if (adapter && is_recorded(viewed->model->layout.parameters[adapter->a].tensor)) return view;
  Runtime& runtime = viewed->model->runtime;
  check_thread(runtime);
  const Runtime::Lock lock(runtime);
  if (!runtime.sequencer().allows_rounds()) return view;
  Shards& shards = *viewed->model->shards;
  at::Tensor whole = shards.copy(viewed->index);
  if (adapter) {
    const at::Tensor a = shards.copy(adapter->a);
    whole = whole.add(adapter->update(a, shards.copy(adapter->b)));
  }
  const std::int64_t begin = parameter.is_boxed() ? 0 : parameter.range.begin;
  const at::Tensor values = whole.as_strided(
      view.sizes(), view.strides(), whole.storage_offset() + view.storage_offset() - begin);
  // A copy gets the master values, as from a parameter that is here.
  return is_copied ? values : values.to(view.scalar_type());
}

}  // namespace

void fetch_for_plain_read(const OperatorTraits& traits, std::span<c10::IValue> arguments) {
  const auto is_read = [&](std::size_t i) { return std::ranges::count(traits.written, i) == 0; };
  bool has_input = false;
  bool fetches = false;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (!is_read(i)) continue;
    for_each_tensor(arguments[i], [&](const at::Tensor& tensor) {
      const std::optional<Viewed> viewed = has_input ? std::nullopt : viewed_parameter(tensor);
      has_input |= !viewed && tensor.defined() && tensor.dim() > 0;
      fetches |= needs_masters(viewed, traits);
    });
  }
  for (std::size_t i = 0; fetches && !has_input && i < arguments.size(); ++i) {
    if (!is_read(i)) continue;
    arguments[i] =
        map_tensors(arguments[i], [&](const at::Tensor& view) { return fetch(view, traits); });
  }
}

}  // namespace lockstep::internal
