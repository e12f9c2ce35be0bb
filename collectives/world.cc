#include "lockstep/collectives/world.h"

#include <ATen/ops/empty.h>

#include <cmath>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lockstep/collectives/cuda/cuda.h"
#include "lockstep/collectives/runtime.h"
#include "lockstep/collectives/user_collectives.h"

namespace lockstep {

using internal::CollectiveKind;
using internal::start_collective;

Work::Work(std::unique_ptr<internal::PendingResult> pending) : pending_(std::move(pending)) {}
Work::Work(Work&& other) noexcept = default;

Work& Work::operator=(Work&& other) noexcept {
  const Work replaced(std::exchange(pending_, std::move(other.pending_)));
  return *this;
}

Work::~Work() {
  try {
    if (pending_) pending_->wait();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // The world has failed, and its next call will say why.
  }
}

std::vector<at::Tensor> Work::wait() {
  if (!pending_) throw Error("this Work has been moved from");
  return pending_->wait();
}

World::World(std::shared_ptr<internal::Runtime> runtime) : runtime_(std::move(runtime)) {}

int World::rank() const { return runtime_->rank(); }
int World::size() const { return runtime_->size(); }
int World::local_rank() const { return runtime_->placement().local_rank; }
c10::Device World::device() const { return runtime_->device(); }

std::string World::device_name() const {
  return device().is_cuda() ? internal::gpu_name(device()) : "CPU";
}

void World::barrier(CallSite site) const { barrier_async(site).wait(); }

void World::broadcast(const at::Tensor& tensor, int root, CallSite site) const {
  broadcast_async(tensor, root, site).wait();
}

void World::all_reduce(const at::Tensor& tensor, ReduceOp op, CallSite site) const {
  all_reduce_async(tensor, op, site).wait();
}

std::vector<at::Tensor> World::all_gather(const at::Tensor& tensor, CallSite site) const {
  return all_gather_async(tensor, site).wait();
}

at::Tensor World::reduce_scatter(const at::Tensor& tensor, ReduceOp op, CallSite site) const {
  return reduce_scatter_async(tensor, op, site).wait().front();
}

at::Tensor World::weighted_mean(const at::Tensor& value, double weight, CallSite site) const {
  if (!std::isfinite(weight) || weight < 0) {
    throw Error(absl::StrCat("weighted_mean needs a finite weight of 0 or more, not ", weight));
  }
  // The weight rides along as one more element.
  const at::Tensor sums =
      at::empty({value.numel() + 1}, at::dtype(at::kDouble).device(value.device())).fill_(weight);
  const at::Tensor weighted = sums.narrow(0, 0, value.numel()).view(value.sizes());
  if (weight > 0) weighted.mul_(value.detach());
  all_reduce(sums, ReduceOp::kSum, site);
  return weighted.div(sums[-1]);
}

Work World::barrier_async(CallSite site) const {
  return Work(start_collective(runtime_, {CollectiveKind::kBarrier}, {}, site));
}

Work World::broadcast_async(const at::Tensor& tensor, int root, CallSite site) const {
  return Work(
      start_collective(runtime_, {.kind = CollectiveKind::kBroadcast, .root = root}, tensor, site));
}

Work World::all_reduce_async(const at::Tensor& tensor, ReduceOp op, CallSite site) const {
  return Work(start_collective(runtime_, {CollectiveKind::kAllReduce, op}, tensor, site));
}

Work World::all_gather_async(const at::Tensor& tensor, CallSite site) const {
  return Work(start_collective(runtime_, {CollectiveKind::kAllGather}, tensor, site));
}

Work World::reduce_scatter_async(const at::Tensor& tensor, ReduceOp op, CallSite site) const {
  return Work(start_collective(runtime_, {CollectiveKind::kReduceScatter, op}, tensor, site));
}

void World::abort(const std::string& reason) const {
  runtime_->monitor().fail(absl::StrCat("rank ", rank(), " failed: ", reason));
  runtime_->monitor().mark_reported();
}

}  // namespace lockstep
