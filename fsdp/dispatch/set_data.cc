#include "lockstep/fsdp/dispatch/set_data.h"

#include "lockstep/collectives/error.h"
#include "lockstep/fsdp/cuts/cut_tensor.h"
#include "lockstep/fsdp/dispatch/cut_parameters.h"
#include "lockstep/fsdp/dispatch/parameter_write.h"
#include "lockstep/fsdp/engine/paged_model.h"
#include "lockstep/fsdp/recomputation/write_log.h"

namespace lockstep::internal {
namespace {

bool is_same_view(const at::Tensor& a, const at::Tensor& b) {
  return is_paged(a) && is_paged(b) && &PagedStorage::of(a) == &PagedStorage::of(b) &&
         a.storage_offset() == b.storage_offset() && a.dtype() == b.dtype() &&
         a.sizes() == b.sizes() && a.strides() == b.strides();
}

// set_data, without the question.
void become(const at::Tensor& tensor, const at::Tensor& other) {
  tensor.unsafeGetTensorImpl()->shallow_copy_from(other.getIntrusivePtr());
}

// The donor was computed from rounded values. Where it left them alone, the masters stay.
void write_changes(const at::Tensor& parameter, const at::Tensor& donor) {
  const ParameterWrite write(parameter);
  const at::Tensor& masters = write.stand_in();
  masters.copy_(masters.where(masters.to(donor.dtype()).eq(donor), donor));
  write.commit();
}

// If the last donor is still an alias, it keeps the present values in memory of its own.
void release_donor(const at::Tensor& parameter) {
  const auto& weak = PagedStorage::of(parameter).donor;
  if (!weak) return;
  const at::Tensor donor(weak->lock());
  if (donor.defined() && is_same_view(donor, parameter)) become(donor, parameter.clone());
}

}  // namespace

void prepare_set_data(const at::Tensor& parameter, const at::Tensor& donor) {
  if ((stands_for_whole(parameter) && !is_same_view(parameter, donor)) ||
      CutTensor::of(parameter) != nullptr || CutTensor::of(donor) != nullptr) {
    throw Error(
        "set_data cannot be used with a tensor that is cut over a team, or spread; use copy_ under "
        "torch::NoGradGuard");
  }
  if (!is_paged(parameter) || is_same_view(parameter, donor)) return;
  PagedStorage& storage = PagedStorage::of(parameter);
  if (storage.flat() == PagedStorage::kPlaceholders) Placeholders::refuse_use();
  const std::shared_ptr<PagedModel> model = storage.model();
  const std::optional<int> index = model->layout.find(parameter);
  if (!index || is_paged(donor)) {
    throw Error(
        "set_data cannot tie sharded parameters, or change a view of one. Tie them before "
        "fully_shard, and pass values on with copy_ or clone()");
  }
  if (donor.sizes() != parameter.sizes() || donor.dtype() != parameter.dtype() ||
      donor.device() != parameter.device() || donor.layout() != at::kStrided) {
    throw Error(
        "a sharded parameter cannot be replaced by one of another shape, dtype or device, as "
        "set_data and Module::to would. Choose the dtype "
        "before fully_shard, which moves the model to its device itself. Change values with copy_, "
        "and give torch::load the device: torch::load(model, path, world.device())");
  }
  const c10::AutoGradMode no_grad(false);
  c10::intrusive_ptr<PagedStorage> home = c10::intrusive_ptr<PagedStorage>::reclaim_copy(&storage);
  if (!WriteLog::is_repeating()) {
    release_donor(parameter);
    write_changes(parameter, donor);
    const Runtime::Lock lock(model->runtime);
    const Range& range = model->layout.parameters[*index].range;
    home = storage.hand_over(range.begin, range.end, *model->layout.flat_of(*index).storage);
    home->donor.emplace(donor.getIntrusivePtr());
  }
  become(donor, home->make_tensor(parameter.scalar_type(), parameter.sizes(), parameter.strides(),
                                  parameter.storage_offset()));
}

void refuse_outdated(const at::Tensor& tensor) {
  if (!PagedStorage::of(tensor).is_outdated(tensor)) return;
  throw Error(
      "this tensor was taken from a sharded parameter before set_data, so it no longer has the old "
      "values. To keep those, take a clone()");
}

}  // namespace lockstep::internal
