#pragma once

#include <cstdint>
#include <vector>

#include "lockstep/fsdp/gradients/staging.h"
#include "lockstep/fsdp/gradients/sums.h"
#include "lockstep/fsdp/layout/model_context.h"

namespace lockstep::internal {

// Moves gradients from a rank's staging into their owners' sums, on the reduce stream. Where the
// transport allows, held gradients are *lent* to it instead of being staged.
class Reducer {
 public:
  Reducer(ModelContext& context, Staging& staging, Sums& sums)
      : context_(context), staging_(staging), sums_(sums) {}

  enum class Reach : std::uint8_t { kEveryRank, kThisReplica };

  // Reduces what is held or staged for a flat, once the other ranks agree.
  void request_reduce(int flat, Reach reach);
  // The same, when all ranks are bound to make this call. With nothing staged, sends zeros.
  void reduce(int flat, Reach reach);
  // Sends zeros for a flat that only others want reduced, and keeps what is staged.
  void serve(int flat, Reach reach);
  // Collective. Completes a sum that so far covers only this replica.
  void sum_replicas(int flat);
  // Makes the compute stream wait for every reduce so far.
  void await();

 private:
  using Covers = Sums::Covers;

  bool takes_fragments(int flat) const;
  bool can_lend(int flat) const { return takes_fragments(flat) && staging_.can_lend(flat); }
  void lend(int index, FragmentedGradients gradients);
  // Waits for the reduce that reads `lent_`, and frees them.
  void recall_lent();

  void launch(int index, const at::Tensor& whole, Reach reach);
  void count(int index);
  // Runs `reduce` on the reduce stream, and then puts `result` into the sum, or adds it.
  void run_into_sum(const char* label, const at::Tensor& buffer, Streams::Task reduce,
                    const at::Tensor& result, const Slab& sum, bool adds);
  Stream last_stream() const;
  void retire_in_flight();

  ModelContext& context_;
  Staging& staging_;
  Sums& sums_;
  // The latest reduce keeps its buffer out of the pool, or the next unit would wait to reuse it.
  at::Tensor in_flight_;
  std::vector<at::Tensor> lent_;  // To the latest reduce that needed no buffer.
  Event lent_until_;
  Event reduced_;  // On last_stream().
};

}  // namespace lockstep::internal
