#include "lockstep/fsdp/dispatch/other_stages.h"

#include <algorithm>

#include "lockstep/fsdp/dispatch/pins.h"
#include "lockstep/fsdp/dispatch/product.h"
#include "lockstep/fsdp/libtorch/links.h"
#include "lockstep/fsdp/libtorch/tensor_arguments.h"

namespace lockstep::internal {

void fetch_from_other_stages(const OperatorTraits& traits, std::span<c10::IValue> arguments) {
  const auto fetch = [&](const at::Tensor& view) {
    const std::optional<Viewed> viewed = is_recorded(view) ? std::nullopt : viewed_parameter(view);
    if (!viewed || viewed->model->layout.unit_of(viewed->index).is_here) return view;
    Runtime& runtime = viewed->model->runtime;
    check_thread(runtime);
    const Runtime::Lock lock(runtime);
    if (!runtime.sequencer().allows_rounds()) return view;
    const at::Tensor whole = viewed->model->shards->copy(viewed->index);
    const std::int64_t begin = viewed->parameter().cut ? 0 : viewed->parameter().range.begin;
    const at::Tensor values = whole.as_strided(
        view.sizes(), view.strides(), whole.storage_offset() + view.storage_offset() - begin);
    // A copy gets the master values, as from a parameter that is here.
    return traits.overwrites ? values : values.to(view.scalar_type());
  };
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (std::ranges::count(traits.written, i) == 0) arguments[i] = map_tensors(arguments[i], fetch);
  }
}

}  // namespace lockstep::internal
