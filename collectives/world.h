#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <string>
#include <vector>

#include "lockstep/collectives/call_site.h"
#include "lockstep/collectives/error.h"
#include "lockstep/collectives/init_options.h"
#include "lockstep/collectives/reduce_op.h"

namespace c10d {
class Store;
}  // namespace c10d

namespace lockstep {

namespace internal {
class PendingResult;
class Runtime;
class WorldAccess;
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

  /// Returns the result: a tensor per rank for all_gather, none for a barrier, otherwise one. On
  /// CUDA it is the current stream that waits, not the host. It may be called again. Not
  /// collective, unless it overwrites a sharded parameter.
  std::vector<at::Tensor> wait();

 private:
  friend class World;
  explicit Work(std::unique_ptr<internal::PendingResult> pending);

  std::unique_ptr<internal::PendingResult> pending_;
};

/// As the root of a broadcast: the lowest rank that has not joined.
inline constexpr int kFirstActiveRank = -1;

/// The ranks of one job. A cheap handle: copies, sharded models, Joins, Works and Profilers all
/// keep the world alive. When the last of them goes, this rank serves its shards until every rank
/// has got that far.
///
/// A call marked *collective* must be made by every active rank, in the same order and with
/// matching arguments; otherwise all ranks throw a WorldError that shows each one's call. Inside a
/// Join, a rank that has joined takes part by itself and contributes nothing. One thread at a time
/// may use a world. Tensors must be dense, may be on any device, and are not tracked by autograd.
/// An unsuitable tensor or root throws an Error on that rank before anything is sent, and the
/// others go on waiting for its call.
class World {
 public:
  int rank() const;
  int size() const;
  /// This rank's index among those on its host.
  int local_rank() const;
  /// Where this rank's parameters live.
  c10::Device device() const;
  /// "CPU", or a GPU's model, as "NVIDIA H100 80GB HBM3".
  std::string device_name() const;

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

  /// Fails the world: every other rank throws a WorldError with this rank's number and `reason`.
  /// Call it from a catch block, inside or outside a Join. An exception that nothing catches is
  /// passed on without it. Not collective, safe from any thread, and without effect if the world
  /// has failed already.
  void abort(const std::string& reason) const;

 private:
  friend class internal::WorldAccess;
  explicit World(std::shared_ptr<internal::Runtime> runtime);

  std::shared_ptr<internal::Runtime> runtime_;
};

/// Collective. Connects to the other ranks of a job that `lockstep run`, torchrun, srun or mpirun
/// started, or that RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT describe. With none of these,
/// returns a world of one that opens no socket. If ranks are missing at the time-out, it throws an
/// Error that names them. Processes of another job, or without its secret, are turned away.
World init(const InitOptions& options = {});

/// Collective. The same, for a program that has its own ranks and store. It reads no launcher's
/// variables, and its keys in the store start with "lockstep".
World init(int rank, int size, const c10::intrusive_ptr<c10d::Store>& store,
           const InitOptions& options = {});

}  // namespace lockstep
