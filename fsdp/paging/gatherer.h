#pragma once

#include <memory>
#include <set>
#include <vector>

#include "lockstep/fsdp/layout/model_context.h"
#include "lockstep/fsdp/paging/fp8_gather.h"

namespace lockstep::internal {

// Moves the data of gathers: from shards into whole buffers, on the gather stream.
class Gatherer {
 public:
  // Collective.
  explicit Gatherer(ModelContext& context);

  // Whether a gather involves other ranks, and so needs their agreement.
  bool communicates(int unit) const { return context_.shard_groups[unit]->size() > 1; }

  // Starts a gather, which all ranks must if it communicates, and returns the memory that it fills.
  at::Tensor launch(int index);
  // Takes that memory back. `last_use` is on `stream`.
  void release(int index, const at::Tensor& whole, Stream stream, const Event& last_use);

  // Returns memory with the same values that no other rank reads. The compute stream must have
  // waited for the gather.
  at::Tensor make_private(int index, const at::Tensor& whole);

  // Brackets a change of the shards on the compute stream.
  void begin_update();
  void end_update();

  std::int64_t resharded_bytes() const;

 private:
  // A flat's part in a smaller group. Every rank takes part in every gather, if only to serve it,
  // so all ranks agree on when this is valid.
  struct Resharded {
    Transport* group = nullptr;
    at::Tensor part;
    bool valid = false;
  };

  bool is_common(int index, const at::Tensor& whole) const { return whole.is_same(common_[index]); }
  at::Tensor await_owners(int index);

  ModelContext& context_;
  std::vector<at::Tensor> common_;                        // By flat; see common_flats.h.
  std::vector<Resharded> resharded_;                      // By flat.
  std::vector<std::shared_ptr<const Fp8Gather>> in_fp8_;  // By flat; null for other gathers.
  std::set<int> measured_;  // The FP8 flats that have been gathered since the shards changed.
  Event shards_written_;
};

}  // namespace lockstep::internal
