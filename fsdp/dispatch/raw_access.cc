#include "lockstep/fsdp/dispatch/raw_access.h"

#include "lockstep/collectives/control/uncaught.h"

namespace lockstep::internal {

RawAccess::RawAccess(const std::vector<at::Tensor>& tensors) {
  for (const at::Tensor& tensor : tensors) {
    if (is_paged(tensor)) pins_.add(tensor);
  }
  pins_.acquire(Pins::Purpose::kScope);
}

void RawAccess::wait() {
  for (const auto& [model, units] : pins_.groups().subspan(open_groups_)) {
    const Runtime::Lock lock(model->runtime);
    model->pager->make_ready(units, std::nullopt);
    for (const int unit : units) model->pager->seal(unit);
    ++open_groups_;
  }
}

RawAccess::~RawAccess() {
  const Monitor::Unheard unheard;
  for (const auto& [model, units] : pins_.groups().first(open_groups_)) {
    Runtime& runtime = model->runtime;
    const Runtime::Lock lock(runtime);
    try {
      for (const int unit : units) model->pager->unseal(unit);
    } catch (...) {
      runtime.monitor().fail(describe_current_exception(runtime.rank()));
    }
  }
}

}  // namespace lockstep::internal
