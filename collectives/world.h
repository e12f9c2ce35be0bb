#pragma once

#include <memory>
#include <string>
#include <vector>

#include "lockstep/collectives/error.h"
#include "lockstep/collectives/group.h"
#include "lockstep/collectives/init_options.h"

namespace c10d {
class Store;
}  // namespace c10d

namespace lockstep {

namespace internal {
class WorldAccess;
}  // namespace internal

/// The ranks of one job, with the collectives of a Group. A cheap handle: copies, groups, sharded
/// models, Joins, Works and Profilers all keep the world alive. When the last of them goes, this
/// rank serves its shards until every rank has got that far. If the world has failed by then and no
/// call here has thrown that, it is printed, and the process's exit status is not 0.
class World : public Group {
 public:
  /// This rank's index among those on its host.
  int local_rank() const;
  /// Where this rank's parameters live.
  c10::Device device() const;
  /// "CPU", or a GPU's model, as "NVIDIA H100 80GB HBM3".
  std::string device_name() const;

  /// These ranks of the world, this one among them, numbered in the order given. Not collective.
  Group group(std::vector<int> ranks) const;

  /// Fails the world: every other rank throws a WorldError with this rank's number and `reason`.
  /// Call it from a catch block, inside or outside a Join. An exception that nothing catches is
  /// passed on without it. Not collective, safe from any thread, and without effect if the world
  /// has failed already.
  void abort(const std::string& reason) const;

 private:
  friend class internal::WorldAccess;
  explicit World(std::shared_ptr<internal::Runtime> runtime);
  const std::shared_ptr<internal::Runtime>& runtime() const { return runtime_; }
};

/// Collective. Connects to the other ranks of a job that `lockstep run`, torchrun, srun, mpirun or
/// Kubeflow started, or that RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT describe. With none of
/// these, returns a world of one that opens no socket. Throws if the world would leave out other
/// tasks of the same job. If ranks are missing at the time-out, it throws an Error that names them.
/// Processes of another job, or without its secret, are turned away. Where Gloo is used,
/// SIGPIPE gets a handler that does nothing, unless the program has set its own.
World init(const InitOptions& options = {});

/// Collective. The same, for a program that has its own ranks and store. It reads no launcher's
/// variables, and its keys in the store start with "lockstep".
World init(int rank, int size, const c10::intrusive_ptr<c10d::Store>& store,
           const InitOptions& options = {});

}  // namespace lockstep
