#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <vector>

#include "lockstep/collectives/reduce_op.h"

namespace lockstep::internal {

// What Lockstep asks of NCCL, and no more than NCCL can do. Tests put a CPU one in its place.
// Any call may throw, and any may block for good if a peer is gone.
class Communicator {
 public:
  virtual ~Communicator() = default;

  virtual void connect() = 0;

  // These enqueue on the current stream, one thread at a time. `mine` lies within `whole`. Data
  // moves as bytes. Reductions are kSum, kProduct, kMin and kMax, of NCCL's dtypes.
  virtual void all_gather(const at::Tensor& whole, const at::Tensor& mine) = 0;
  virtual void reduce_scatter(const at::Tensor& mine, const at::Tensor& whole, ReduceOp op) = 0;
  virtual void all_reduce(const at::Tensor& tensor, ReduceOp op) = 0;
  virtual void broadcast(const at::Tensor& tensor, int root) = 0;
  virtual void all_to_all(std::vector<at::Tensor> incoming, std::vector<at::Tensor> outgoing) = 0;

  // Says, on any thread and without blocking, whether the current stream has got this far.
  using Marker = std::function<bool()>;
  virtual Marker mark() = 0;

  // Throws if something has failed since it was enqueued. Safe from any thread.
  virtual void check() = 0;
  // Ends what is in flight, leaving its results undefined. Safe from any thread.
  virtual void abort() = 0;
  // Collective. Waits for what is in flight.
  virtual void shut_down() = 0;
};

}  // namespace lockstep::internal
