#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "lockstep/collectives/reduce_op.h"
#include "lockstep/collectives/streams/streams.h"

namespace lockstep::internal {

// Some of an array's bytes, wherever they lie in host memory.
struct Fragment {
  std::int64_t offset;
  std::int64_t bytes;
  const void* data;
};

// Moves tensors within a group of ranks. Each call is collective over the group, works in place on
// a contiguous one-dimensional tensor, and is made from a task on `stream`. When it returns, later
// work on that stream sees the result. ReduceOp::kMean is not supported.
class Transport {
 public:
  Transport(int rank, int size) : rank_(rank), size_(size) {}
  virtual ~Transport() = default;

  // Within the group.
  int rank() const { return rank_; }
  int size() const { return size_; }

  // The part of `whole` that belongs to `rank`. For all_gather and reduce_scatter the length of
  // `whole` is a multiple of size(), so that the parts are equal.
  at::Tensor part(const at::Tensor& whole, int rank) const {
    return whole.slice(0, whole.numel() * rank / size_, whole.numel() * (rank + 1) / size_);
  }

  // Fills the other ranks' parts of `whole`.
  virtual void all_gather(Stream stream, const at::Tensor& whole) = 0;
  // The same, and fills this rank's part from `mine`, which has the same dtype.
  virtual void all_gather_from(Stream stream, const at::Tensor& whole, const at::Tensor& mine);
  // Combines all ranks' values in this rank's part. The other parts become undefined.
  virtual void reduce_scatter(Stream stream, const at::Tensor& whole, ReduceOp op) = 0;
  // If a transport has it: a reduce_scatter that sums an array of `into`'s dtype, given as
  // ascending fragments with zeros between them, and puts this rank's part into `into`, or adds it.
  // Other ranks may call either.
  virtual bool sums_fragments() const { return false; }
  virtual void sum_fragments(Stream stream, std::span<const Fragment> fragments,
                             const at::Tensor& into, bool adds);
  // Leaves the same bits on every rank.
  virtual void all_reduce(Stream stream, const at::Tensor& tensor, ReduceOp op) = 0;
  virtual void broadcast(Stream stream, const at::Tensor& tensor, int root) = 0;
  // Sends `outgoing[r]` to rank r, and fills `incoming[r]` from it. All hold bytes, and may be
  // empty.
  virtual void all_to_all(Stream stream, const std::vector<at::Tensor>& incoming,
                          const std::vector<at::Tensor>& outgoing) = 0;
  // Whether the first all_to_all takes much memory for good, as NCCL gives each pair of ranks
  // device buffers of its own. A run that fits may then no longer.
  virtual bool pairs_take_memory() const { return false; }

  // Whether all of the group can map the same host memory.
  virtual bool shares_memory() const { return false; }
  // Whether a call only launches work on the device, and so never waits for another rank.
  virtual bool runs_on_device() const { return false; }

  // Makes calls in progress, and all later ones, end soon. Safe from any thread.
  virtual void abort() = 0;

 private:
  int rank_;
  int size_;
};

// into = op(into, other)
void combine(const at::Tensor& into, const at::Tensor& other, ReduceOp op);

}  // namespace lockstep::internal
