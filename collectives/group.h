#pragma once

#include <ATen/core/Tensor.h>
#include <memory>
#include <vector>

#include "lockstep/collectives/call_site.h"
#include "lockstep/collectives/error.h"
#include "lockstep/collectives/reduce_op.h"

namespace lockstep {

namespace internal {
class PendingResult;
class Runtime;
}  // namespace internal

/// A collective whose data is on its way. Leave its tensors alone until wait() has returned.
class [[nodiscard]] Work {
 public:
  Work(Work&& other) noexcept;
  Work& operator=(Work&& other) noexcept;
  Work(const Work&) = delete;
  Work& operator=(const Work&) = delete;
  /// Waits, if wait() was not called.
  ~Work();

  /// Returns the result: a tensor per rank for all_gather and all_to_all, none for a barrier or a
  /// send, otherwise one. On CUDA it is the current stream that waits, not the host. It may be
  /// called again. Not collective, unless it overwrites a sharded parameter.
  std::vector<at::Tensor> wait();

 private:
  friend class Group;
  explicit Work(std::unique_ptr<internal::PendingResult> pending);

  std::unique_ptr<internal::PendingResult> pending_;
};

/// As the root of a broadcast: the lowest rank that has not joined.
inline constexpr int kFirstActiveRank = -1;

/// Some ranks of a world, numbered from 0: from Mesh::group or World::group, or the World itself. A
/// cheap handle, which keeps the world alive.
///
/// A call marked *collective* must be made by every active rank of the group, in the same order and
/// with matching arguments; otherwise all ranks throw a WorldError that shows each one's call. A
/// rank serves its shards while it waits. The call starts once every other rank of the world waits
/// too, in any collective call, so groups that share no rank may do different things.
///
/// Inside a Join, a rank that has joined takes part by itself and contributes nothing. One thread
/// at a time may use a world. Tensors must be dense, may be on any device, and are not tracked by
/// autograd. An unsuitable tensor or rank throws an Error on that rank before anything is sent, and
/// the others go on waiting for its call.
class Group {
 public:
  int rank() const;
  int size() const;
  /// The world's number for each of the group's ranks.
  std::vector<int> ranks() const;

  /// Collective. Returns once every active rank has called it.
  void barrier(CallSite site = CallSite::current()) const;

  /// Collective. Overwrites `tensor` with that of `root`, which must be active.
  void broadcast(const at::Tensor& tensor, int root, CallSite site = CallSite::current()) const;

  /// Collective. Overwrites `tensor` with the active ranks' combined value, the same on all.
  void all_reduce(const at::Tensor& tensor, ReduceOp op = ReduceOp::kSum,
                  CallSite site = CallSite::current()) const;

  /// Collective. Returns every rank's tensor, by rank. Only their first dimensions may differ, and
  /// a joined rank's is empty. Scalars come back with one dimension.
  std::vector<at::Tensor> all_gather(const at::Tensor& tensor,
                                     CallSite site = CallSite::current()) const;

  /// Collective. Combines `tensor` as all_reduce does, and returns part rank() of size() equal
  /// parts of its first dimension.
  at::Tensor reduce_scatter(const at::Tensor& tensor, ReduceOp op = ReduceOp::kSum,
                            CallSite site = CallSite::current()) const;

  /// Collective. Returns the mean of the active ranks' `value`s, each counted `weight` times, in
  /// double precision. A value of weight zero is ignored even if it is NaN. If all weights are zero
  /// the result is NaN.
  at::Tensor weighted_mean(const at::Tensor& value, double weight,
                           CallSite site = CallSite::current()) const;

  /// Collective. Sends `parts[r]` to rank r, and returns what each rank sent to this one. All parts
  /// have one dtype, and only their first dimensions may differ. A joined rank sends no rows, and
  /// sending it any fails the world. At most 2,048 ranks.
  std::vector<at::Tensor> all_to_all(const std::vector<at::Tensor>& parts,
                                     CallSite site = CallSite::current()) const;

  /// Collective over the two ranks, neither of which may have joined. A send waits for its receive,
  /// which returns a tensor of the sender's shape and dtype on this rank's device.
  void send(const at::Tensor& tensor, int to, CallSite site = CallSite::current()) const;
  at::Tensor receive(int from, CallSite site = CallSite::current()) const;

  /// Collective. The same operations, but they return as soon as all ranks have made the call, and
  /// the data moves while the caller computes. The barrier's Work covers earlier collectives' data.
  Work barrier_async(CallSite site = CallSite::current()) const;
  Work broadcast_async(const at::Tensor& tensor, int root,
                       CallSite site = CallSite::current()) const;
  Work all_reduce_async(const at::Tensor& tensor, ReduceOp op = ReduceOp::kSum,
                        CallSite site = CallSite::current()) const;
  Work all_gather_async(const at::Tensor& tensor, CallSite site = CallSite::current()) const;
  Work reduce_scatter_async(const at::Tensor& tensor, ReduceOp op = ReduceOp::kSum,
                            CallSite site = CallSite::current()) const;
  Work all_to_all_async(const std::vector<at::Tensor>& parts,
                        CallSite site = CallSite::current()) const;
  Work send_async(const at::Tensor& tensor, int to, CallSite site = CallSite::current()) const;
  Work receive_async(int from, CallSite site = CallSite::current()) const;

 private:
  friend class World;

  Group(std::shared_ptr<internal::Runtime> runtime, std::vector<int> members);

  std::shared_ptr<internal::Runtime> runtime_;
  std::vector<int> members_;  // Empty for the whole world.
};

}  // namespace lockstep
