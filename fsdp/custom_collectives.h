#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

namespace lockstep {

namespace internal {
class GroupView;
}  // namespace internal

/// The ranks that hold one copy of a model between them, as a custom collective sees them. Each
/// call is collective over them, and works in place on a contiguous one-dimensional tensor on the
/// device.
class ShardGroup {
 public:
  virtual ~ShardGroup() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  /// `whole` consists of size() equal parts. Fills the other ranks' parts.
  virtual void all_gather(const at::Tensor& whole) const = 0;
  /// Sums all ranks' values in this rank's part. The other parts become undefined.
  virtual void reduce_scatter(const at::Tensor& whole) const = 0;
  virtual void all_reduce(const at::Tensor& tensor) const = 0;

 private:
  // The only subclass, so that calls can be added.
  friend class internal::GroupView;
  ShardGroup() = default;
};

/// Runs on every rank, joined ones too, on one of Lockstep's streams: a worker thread on a CPU, the
/// current CUDA stream on a GPU. It must use neither World nor a sharded model, and must not keep
/// the tensor, which includes padding. If it throws, the world fails.
using CustomCollective = std::function<void(const at::Tensor&, const ShardGroup&)>;

}  // namespace lockstep
