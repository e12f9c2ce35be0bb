#pragma once

#include "lockstep/collectives/error.h"
#include "lockstep/collectives/transport/transport.h"
#include "lockstep/fsdp/custom_collectives.h"

namespace lockstep::internal {

// A transport and a stream, as users' custom collectives see them.
class GroupView final : public ShardGroup {
 public:
  GroupView(Transport& transport, Stream stream) : transport_(transport), stream_(stream) {}

  int rank() const override { return transport_.rank(); }
  int size() const override { return transport_.size(); }

  void all_gather(const at::Tensor& whole) const override {
    transport_.all_gather(stream_, checked(whole, size()));
  }
  void reduce_scatter(const at::Tensor& whole) const override {
    transport_.reduce_scatter(stream_, checked(whole, size()), ReduceOp::kSum);
  }
  void all_reduce(const at::Tensor& tensor) const override {
    transport_.all_reduce(stream_, checked(tensor, 1), ReduceOp::kSum);
  }

 private:
  static at::Tensor checked(const at::Tensor& tensor, int parts) {
    if (tensor.dim() == 1 && tensor.is_contiguous() && tensor.numel() % parts == 0) return tensor;
    throw Error(c10::str("a ShardGroup needs a contiguous tensor of one dimension that divides by ",
                         parts, ", not one of shape ", tensor.sizes()));
  }

  Transport& transport_;
  Stream stream_;
};

}  // namespace lockstep::internal
