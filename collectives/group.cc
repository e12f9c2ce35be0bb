#include "lockstep/collectives/group.h"

#include <ATen/ops/empty.h>
#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lockstep/collectives/runtime.h"
#include "lockstep/collectives/user_collectives.h"

namespace lockstep {
namespace {

// Returns the world's number for it.
int peer_of(const Group& group, int peer, const char* call) {
  if (peer >= 0 && peer < group.size() && peer != group.rank()) return group.ranks()[peer];
  throw Error(absl::StrCat(call, " on rank ", group.rank(), " of ", group.size(),
                           " needs another of those ranks, not ", peer));
}

}  // namespace

using internal::CollectiveKind;
using internal::start_collective;

Work::Work(std::unique_ptr<internal::PendingResult> pending) : pending_(std::move(pending)) {}
Work::Work(Work&& other) noexcept = default;

Work& Work::operator=(Work&& other) noexcept {
  const Work replaced(std::exchange(pending_, std::move(other.pending_)));
  return *this;
}

Work::~Work() {
  const internal::Monitor::Unheard unheard;
  try {
    if (pending_) pending_->wait();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // The world has failed, and its next call, or its end, will say why.
  }
}

std::vector<at::Tensor> Work::wait() {
  if (!pending_) throw Error("this Work has been moved from");
  return pending_->wait();
}

Group::Group(std::shared_ptr<internal::Runtime> runtime, std::vector<int> members)
    : runtime_(std::move(runtime)), members_(std::move(members)) {}

int Group::rank() const {
  if (members_.empty()) return runtime_->rank();
  return static_cast<int>(std::ranges::find(members_, runtime_->rank()) - members_.begin());
}

int Group::size() const {
  return members_.empty() ? runtime_->size() : static_cast<int>(members_.size());
}

std::vector<int> Group::ranks() const {
  return members_.empty() ? internal::first_ranks(size()) : members_;
}

void Group::barrier(CallSite site) const { barrier_async(site).wait(); }

void Group::broadcast(const at::Tensor& tensor, int root, CallSite site) const {
  broadcast_async(tensor, root, site).wait();
}

void Group::all_reduce(const at::Tensor& tensor, ReduceOp op, CallSite site) const {
  all_reduce_async(tensor, op, site).wait();
}

std::vector<at::Tensor> Group::all_gather(const at::Tensor& tensor, CallSite site) const {
  return all_gather_async(tensor, site).wait();
}

at::Tensor Group::reduce_scatter(const at::Tensor& tensor, ReduceOp op, CallSite site) const {
  return reduce_scatter_async(tensor, op, site).wait().front();
}

at::Tensor Group::weighted_mean(const at::Tensor& value, double weight, CallSite site) const {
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

std::vector<at::Tensor> Group::all_to_all(const std::vector<at::Tensor>& parts,
                                          CallSite site) const {
  return all_to_all_async(parts, site).wait();
}

void Group::send(const at::Tensor& tensor, int to, CallSite site) const {
  send_async(tensor, to, site).wait();
}

at::Tensor Group::receive(int from, CallSite site) const {
  return receive_async(from, site).wait().front();
}

Work Group::barrier_async(CallSite site) const {
  return Work(start_collective(runtime_, members_, {CollectiveKind::kBarrier}, {}, site));
}

Work Group::broadcast_async(const at::Tensor& tensor, int root, CallSite site) const {
  return Work(start_collective(runtime_, members_,
                               {.kind = CollectiveKind::kBroadcast, .root = root}, {tensor}, site));
}

Work Group::all_reduce_async(const at::Tensor& tensor, ReduceOp op, CallSite site) const {
  return Work(
      start_collective(runtime_, members_, {CollectiveKind::kAllReduce, op}, {tensor}, site));
}

Work Group::all_gather_async(const at::Tensor& tensor, CallSite site) const {
  return Work(start_collective(runtime_, members_, {CollectiveKind::kAllGather}, {tensor}, site));
}

Work Group::reduce_scatter_async(const at::Tensor& tensor, ReduceOp op, CallSite site) const {
  return Work(
      start_collective(runtime_, members_, {CollectiveKind::kReduceScatter, op}, {tensor}, site));
}

Work Group::all_to_all_async(const std::vector<at::Tensor>& parts, CallSite site) const {
  return Work(start_collective(runtime_, members_, {CollectiveKind::kAllToAll}, parts, site));
}

Work Group::send_async(const at::Tensor& tensor, int to, CallSite site) const {
  return Work(internal::start_send(runtime_, tensor, peer_of(*this, to, "send"), site));
}

Work Group::receive_async(int from, CallSite site) const {
  return Work(internal::start_receive(runtime_, peer_of(*this, from, "receive"), site));
}

}  // namespace lockstep
