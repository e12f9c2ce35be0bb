#pragma once

#include <vector>

#include "lockstep/fsdp/checkpoint/loading/tensor_store.h"
#include "lockstep/fsdp/layout/model_context.h"

namespace lockstep::internal {

// Fills a model's shards, or slabs that are sharded like them, from stored tensors.
//
// A rank's shards have pieces of every file. If each read its own, a checkpoint of N ranks would be
// opened N * N times. So each rank reads one run of the bytes, and sends it to its owners.
class ShardReader {
 public:
  ShardReader(ModelContext& context, const TensorStore& store) : context_(context), store_(store) {}

  // `owned` is this rank's elements of something shaped like `parameter`, which `tensor` fills from
  // the element `first`.
  void add(const StoredTensor& tensor, bool transposed, int parameter, Slab owned,
           std::int64_t first = 0);
  // Collective, with the same tensors added on all ranks.
  void read_all();

 private:
  struct Target {
    const StoredTensor* tensor;
    bool transposed;
    int parameter;
    Slab owned;
    std::int64_t first;

    Range range() const { return {first, first + tensor->numel()}; }
  };

  // Some of a target's elements, in the order of the parameter's memory.
  struct Piece {
    const Target* target;
    Range range;
  };

  void require_same_targets() const;
  // Cuts `range` of a target into pieces that are small enough to hold, if it is stored in order.
  void cut(const Target& target, const Range& range, std::vector<Piece>& pieces) const;
  void read_own_parts() const;
  std::vector<std::vector<Piece>> deal() const;
  void read_and_send() const;
  bool is_stored_in_order(const Target& target) const;
  at::Tensor read(const Piece& piece) const;
  // This rank's part of a piece, and where that goes.
  Part own_part(const Piece& piece) const;
  Slab own_slab(const Piece& piece) const;

  ModelContext& context_;
  const TensorStore& store_;
  std::vector<Target> targets_;
};

}  // namespace lockstep::internal
