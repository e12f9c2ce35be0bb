#include "lockstep/fsdp/parameter_write.h"

#include <utility>

#include "lockstep/fsdp/pins.h"

namespace lockstep::internal {
namespace {

// From a view's first element to its last.
Range extent_of(const at::Tensor& view) {
  Range range{view.storage_offset(), view.storage_offset()};
  if (view.numel() == 0) return range;
  ++range.end;
  for (std::int64_t dim = 0; dim < view.dim(); ++dim) {
    range.end += (view.size(dim) - 1) * view.stride(dim);
  }
  return range;
}

}  // namespace

ParameterWrite::ParameterWrite(at::Tensor target)
    : target_(std::move(target)),
      engine_(PagedStorage::of(target_).engine()),
      flat_(PagedStorage::of(target_).flat()),
      range_(extent_of(target_)) {
  if (flat_ == PagedStorage::kPlaceholders) Placeholders::refuse_use();
  if (target_.requires_grad() && c10::GradMode::is_enabled()) {
    throw Error("a parameter that requires grad can be written only under torch::NoGradGuard");
  }
  if (target_.scalar_type() != engine_->layout().flats[flat_].compute_dtype) {
    throw Error("a sharded parameter cannot be written through a view of another dtype");
  }
  check_thread(engine_->runtime());
  const Runtime::Lock lock(engine_->runtime());
  values_ = engine_->read(flat_, range_);
  stand_in_ = values_.tensor_data().as_strided(target_.sizes(), target_.strides());
}

void ParameterWrite::commit() const {
  if (stand_in_.sizes() != target_.sizes()) {
    throw Error(c10::str("a sharded parameter of shape ", target_.sizes(),
                         " cannot take a result of shape ", stand_in_.sizes()));
  }
  const Runtime::Lock lock(engine_->runtime());
  engine_->write(flat_, range_, values_);
  if (!target_.is_inference()) target_.unsafeGetTensorImpl()->bump_version();
}

}  // namespace lockstep::internal
