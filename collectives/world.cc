#include "lockstep/collectives/world.h"

#include <utility>

#include <set>
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "lockstep/collectives/cuda/cuda.h"
#include "lockstep/collectives/runtime.h"

namespace lockstep {

World::World(std::shared_ptr<internal::Runtime> runtime) : Group(std::move(runtime), {}) {}

int World::local_rank() const { return runtime_->placement().local_rank; }
c10::Device World::device() const { return runtime_->device(); }

std::string World::device_name() const {
  return device().is_cuda() ? internal::gpu_name(device()) : "CPU";
}

Group World::group(std::vector<int> ranks) const {
  const std::set<int> different(ranks.begin(), ranks.end());
  if (!different.contains(rank()) || different.size() != ranks.size() || *different.begin() < 0 ||
      *different.rbegin() >= size()) {
    throw Error(absl::StrCat("a group on rank ", rank(),
                             " needs that rank among different ones from 0 to ", size() - 1,
                             ", not {", absl::StrJoin(ranks, ", "), "}"));
  }
  if (ranks == this->ranks()) ranks.clear();
  return {runtime_, std::move(ranks)};
}

void World::abort(const std::string& reason) const {
  runtime_->monitor().fail(absl::StrCat("rank ", rank(), " failed: ", reason));
  runtime_->monitor().mark_reported();
}

}  // namespace lockstep
