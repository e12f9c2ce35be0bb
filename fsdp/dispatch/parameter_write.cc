#include "lockstep/fsdp/dispatch/parameter_write.h"

#include <algorithm>
#include <utility>

#include <tuple>
#include "lockstep/fsdp/dispatch/cut_parameters.h"
#include "lockstep/fsdp/dispatch/pins.h"
#include "lockstep/fsdp/libtorch/autograd_bridge.h"
#include "lockstep/fsdp/libtorch/tensor_arguments.h"

namespace lockstep::internal {
namespace {

// From a view's first element to its last. Teammates must agree on it, so for a parameter that is
// cut it is the whole slot.
Range extent_of(const at::Tensor& view, const Layout& layout, int flat) {
  const Parameter& parameter = layout.parameters[layout.parameter_at(flat, view.storage_offset())];
  if (parameter.cut) return parameter.slot;
  Range range{view.storage_offset(), view.storage_offset()};
  if (view.numel() == 0) return range;
  ++range.end;
  for (std::int64_t dim = 0; dim < view.dim(); ++dim) {
    range.end += (view.size(dim) - 1) * view.stride(dim);
  }
  return range;
}

// A paged tensor's master values, if those have this dtype and it does not, or if it is gathered in
// FP8. Otherwise the tensor itself.
at::Tensor unrounded(const at::Tensor& tensor, at::ScalarType dtype) {
  const PagedStorage& storage = PagedStorage::of(tensor);
  if (storage.flat() == PagedStorage::kPlaceholders) return tensor;
  const std::shared_ptr<PagedModel> model = storage.model();
  const Flat& flat = model->layout.flats[storage.flat()];
  const bool is_differentiated = tensor.requires_grad() && c10::GradMode::is_enabled();
  const bool is_as_good = flat.fp8 != Fp8Scaling::kPerTensor &&
                          (flat.master_dtype != dtype || tensor.scalar_type() == dtype);
  if (is_as_good || tensor.scalar_type() != flat.compute_dtype || tensor.numel() == 0 ||
      is_differentiated || current_graph_task())
    return tensor;
  check_thread(model->runtime);
  const Runtime::Lock lock(model->runtime);
  const int index = model->layout.parameter_at(storage.flat(), tensor.storage_offset());
  const Parameter& parameter = model->layout.parameters[index];
  if (parameter.is_boxed()) return tensor;
  const at::Tensor values = parameter.elements_of(model->shards->copy(index))
                                .to(flat.master_dtype == dtype ? dtype : flat.compute_dtype);
  return values.as_strided(
      tensor.sizes(), tensor.strides(),
      values.storage_offset() + tensor.storage_offset() - parameter.range.begin);
}

}  // namespace

std::vector<ParameterWrite> divert_writes(const OperatorTraits& traits,
                                          std::span<c10::IValue> arguments) {
  std::vector<ParameterWrite> writes;
  const auto divert = [&](const at::Tensor& tensor) {
    return is_paged(tensor) ? writes.emplace_back(tensor).stand_in() : tensor;
  };
  if (traits.training_flag && arguments[*traits.training_flag].toBool()) {
    for (const std::size_t i : traits.statistics) arguments[i] = map_tensors(arguments[i], divert);
  }
  std::optional<at::ScalarType> before;
  std::optional<at::ScalarType> after;
  for (const std::size_t i : traits.written) {
    for_each_tensor(arguments[i], [&](const at::Tensor& tensor) { before = tensor.scalar_type(); });
    arguments[i] = map_tensors(arguments[i], divert);
    for_each_tensor(arguments[i], [&](const at::Tensor& tensor) { after = tensor.scalar_type(); });
  }
  for (std::size_t i = 0; after && i < arguments.size(); ++i) {
    if (std::ranges::count(traits.written, i) > 0) continue;
    arguments[i] = map_tensors(arguments[i], [&](const at::Tensor& tensor) {
      const at::Tensor read = is_paged(tensor) ? unrounded(tensor, *after) : tensor;
      // An operand that matched the parameter must match its stand-in.
      return before != after && read.scalar_type() == before ? read.to(*after) : read;
    });
  }
  return writes;
}

ParameterWrite::ParameterWrite(at::Tensor target)
    : target_(std::move(target)),
      model_(PagedStorage::of(target_).model()),
      flat_(PagedStorage::of(target_).flat()) {
  if (flat_ == PagedStorage::kPlaceholders) Placeholders::refuse_use();
  if (target_.requires_grad() && c10::GradMode::is_enabled()) {
    throw Error("a parameter that requires grad can be written only under torch::NoGradGuard");
  }
  if (target_.scalar_type() != model_->layout.flats[flat_].compute_dtype) {
    throw Error("a sharded parameter cannot be written through a view of another dtype");
  }
  if (stands_for_whole(target_)) {
    std::tie(values_, stand_in_) = masters_behind(target_);
    return;
  }
  check_thread(model_->runtime);
  const Runtime::Lock lock(model_->runtime);
  range_ = extent_of(target_, model_->layout, flat_);
  values_ = model_->shards->read(flat_, range_);
  stand_in_ = values_.tensor_data().as_strided(
      target_.sizes(), target_.strides(),
      values_.storage_offset() + target_.storage_offset() - range_.begin);
}

void ParameterWrite::commit() const {
  if (stand_in_.sizes() != target_.sizes()) {
    throw Error(c10::str("a sharded parameter of shape ", target_.sizes(),
                         " cannot take a result of shape ", stand_in_.sizes()));
  }
  if (stands_for_whole(target_)) {
    write_masters(target_, values_);
    return;
  }
  const Runtime::Lock lock(model_->runtime);
  model_->shards->write(flat_, range_, values_);
  if (!target_.is_inference()) target_.unsafeGetTensorImpl()->bump_version();
}

}  // namespace lockstep::internal
