#include "lockstep/fsdp/raw_access.h"

#include "absl/strings/str_cat.h"
#include "lockstep/collectives/control/uncaught.h"

namespace lockstep::internal {
namespace {

// Each rank can vouch for the part that it owns.
void check_unwritten(Engine& engine, int unit) {
  for (const int index : engine.layout().units[unit].flats) {
    const Flat& flat = engine.layout().flats[index];
    const at::Tensor gathered = flat.owned.view(engine.pager().whole(index), {0, flat.numel});
    // As bytes, since NaN equals nothing.
    if (gathered.view(at::kByte).equal(flat.shard.to(gathered.options()).view(at::kByte))) continue;
    throw Error(
        absl::StrCat("a parameter in ", engine.layout().units[unit].name,
                     " was written through a pointer inside unshard(), which would be lost. "
                     "Write it with a tensor operator such as copy_"));
  }
}

}  // namespace

RawAccess::RawAccess(const std::vector<at::Tensor>& tensors) {
  for (const at::Tensor& tensor : tensors) {
    if (is_paged(tensor)) pins_.add(tensor);
  }
  pins_.acquire(Pins::Purpose::kScope);
}

RawAccess::~RawAccess() {
  for (const auto& [engine, units] : pins_.groups()) {
    Runtime& runtime = engine->runtime();
    const Runtime::Lock lock(runtime);
    try {
      for (const int unit : units) check_unwritten(*engine, unit);
    } catch (...) {
      runtime.monitor().fail(describe_current_exception(runtime.rank()));
    }
  }
}

}  // namespace lockstep::internal
