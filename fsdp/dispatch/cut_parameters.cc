#include "lockstep/fsdp/dispatch/cut_parameters.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "lockstep/fsdp/cuts/cut_tensor.h"
#include "lockstep/fsdp/dispatch/pins.h"
#include "lockstep/fsdp/dispatch/product.h"
#include "lockstep/fsdp/libtorch/links.h"

namespace lockstep::internal {
namespace {

Viewed cut_parameter_of(const at::Tensor& view) {
  std::optional<Viewed> viewed = viewed_parameter(view);
  if (!viewed) throw Error("a parameter that is cut over a team cannot be viewed as another dtype");
  return *std::move(viewed);
}

}  // namespace

bool is_spread(const at::Tensor& view) { return cut_parameter_of(view).parameter().is_spread; }

at::Tensor as_cut_tensor(const at::Tensor& view) {
  const Viewed viewed = cut_parameter_of(view);
  const Parameter& parameter = viewed.parameter();
  if (parameter.is_spread) {
    throw Error(
        absl::StrCat("'", parameter.name,
                     "' is spread over ranks, so only its Experts layer can differentiate it"));
  }
  const AxisRef& axis = viewed.model->tensor_axis;
  const Cut cut = *parameter.cut;
  const std::int64_t size = parameter.whole_shape[cut.dimension];
  const at::Tensor box = parameter.paged_box.tensor_data();
  if (is_recorded(view) && parameter.tensor.requires_grad())
    link(box, parameter.tensor,
         [axis, cut, size](const at::Tensor& gradient) { return wrap(gradient, axis, cut, size); });
  at::Tensor whole = wrap(box, axis, cut, size);
  const auto narrow = [&](int dimension, const Range& range) {
    if (range.size() != whole.size(dimension))
      whole = whole.slice(dimension, range.begin, range.end);
  };
  if (view.dim() == 1 && whole.dim() == 1 && view.stride(0) == 1) {
    narrow(0, {view.storage_offset(), view.storage_offset() + view.size(0)});
    return whole;
  }
  for (const bool is_transposed : {false, true}) {
    const auto block = view.dim() == 2 && whole.dim() == 2
                           ? block_of(parameter, view, is_transposed)
                           : std::nullopt;
    if (!block) continue;
    for (const int dimension : {0, 1}) narrow(dimension, (*block)[dimension]);
    return is_transposed ? whole.t() : whole;
  }
  if (view.is_contiguous() && view.numel() == whole.numel()) return whole.view(view.sizes());
  return whole.as_strided(view.sizes(), view.strides(), view.storage_offset());
}

std::pair<at::Tensor, at::Tensor> masters_behind(const at::Tensor& view) {
  const auto [model, index] = cut_parameter_of(view);
  check_thread(model->runtime);
  const Runtime::Lock lock(model->runtime);
  const at::Tensor whole = model->shards->copy(index).tensor_data();
  return {whole, whole.tensor_data().as_strided(view.sizes(), view.strides(),
                                                whole.storage_offset() + view.storage_offset())};
}

void write_masters(const at::Tensor& view, const at::Tensor& whole) {
  const Viewed viewed = cut_parameter_of(view);
  if (viewed.parameter().is_spread) {
    const Runtime::Lock lock(viewed.model->runtime);
    viewed.model->shards->write_spread(viewed.index, whole);
    viewed.parameter().tensor.unsafeGetTensorImpl()->bump_version();
    return;
  }
  const TeamAxis& axis = *viewed.model->tensor_axis;
  viewed.parameter().paged_box.copy_(
      viewed.parameter().cut->part_of(whole.detach(), axis.member(), axis.members()));
}

}  // namespace lockstep::internal
