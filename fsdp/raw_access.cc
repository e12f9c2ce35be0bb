#include "lockstep/fsdp/raw_access.h"

#include "lockstep/collectives/control/uncaught.h"

namespace lockstep::internal {

RawAccess::RawAccess(const std::vector<at::Tensor>& tensors) {
  for (const at::Tensor& tensor : tensors) {
    if (is_paged(tensor)) pins_.add(tensor);
  }
  pins_.acquire(Pins::Purpose::kScope);
  for (const auto& [engine, units] : pins_.groups()) {
    const Runtime::Lock lock(engine->runtime());
    for (const int unit : units) engine->pager().seal(unit);
  }
}

RawAccess::~RawAccess() {
  for (const auto& [engine, units] : pins_.groups()) {
    Runtime& runtime = engine->runtime();
    const Runtime::Lock lock(runtime);
    try {
      for (const int unit : units) engine->pager().unseal(unit);
    } catch (...) {
      runtime.monitor().fail(describe_current_exception(runtime.rank()));
    }
  }
}

}  // namespace lockstep::internal
