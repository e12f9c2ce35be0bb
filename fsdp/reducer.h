#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "lockstep/fsdp/held_gradients.h"
#include "lockstep/fsdp/model_context.h"

namespace lockstep::internal {

// Moves gradients from autograd to their owners. They are *held* as they arrive, *staged* in one
// buffer when their flat is complete, reduce-scattered, and added to the flat's *sum*: a shard of
// the undivided total over all ranks and all backwards since it was cleared. Where the transport
// allows, held gradients are *lent* to it instead of being staged.
class Reducer {
 public:
  explicit Reducer(ModelContext& context);

  void hold(int parameter, const at::Tensor& gradient);
  // Stages what is held for a flat, for later backwards to add to.
  void hold_back(int flat);
  bool has_unreduced(int flat) const {
    return flats_[flat].staged.defined() || !flats_[flat].held.empty();
  }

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

  // The elements of a parameter's sum that this rank owns. Its flat must have been reduced.
  Slab sum_of(int parameter) const;
  const Slab& flat_sum(int flat) const { return flats_[flat].sum; }
  // Multiplies a parameter's sum by a scalar tensor. This is put off, so that an optimizer can fold
  // it into its own pass: the true sum is sum_of() times factor_of(), if that is defined.
  void scale(std::span<const int> parameters, const at::Tensor& factor);
  const at::Tensor& factor_of(int parameter) const { return factors_[parameter]; }

  // Drops all that these parameters have of gradients.
  void clear(std::span<const int> parameters);

  std::int64_t unreduced_bytes() const;
  std::int64_t sum_bytes() const;

 private:
  enum class Covers : std::uint8_t {
    kNothing,  // `sum` holds old values, which the next reduce overwrites.
    kThisReplica,
    kEveryRank,
  };
  struct FlatState {
    std::vector<HeldGradient> held;
    at::Tensor staged;  // Zero wherever it has no gradient.
    Slab sum;
    Covers covers = Covers::kNothing;
  };

  bool takes_fragments(int flat) const;
  bool can_lend(int flat) const;
  void lend(int index, FragmentedGradients gradients);
  // Waits for the reduce that reads `lent_`, and frees them.
  void recall_lent();
  // Before a reduce into a flat's sum.
  void prepare_sum(int index);
  void stage_to_send(int flat);
  // `dtype` is for a new buffer.
  void stage(int flat, at::ScalarType dtype);
  at::Tensor acquire_staging(int flat, at::ScalarType dtype);
  at::Tensor in_reduce_dtype(int flat, const at::Tensor& staged);
  void launch(int index, const at::Tensor& whole, Reach reach);
  // Runs `reduce` on the reduce stream, and then puts `result` into the sum, or adds it.
  void run_into_sum(const char* label, const at::Tensor& buffer, Streams::Task reduce,
                    const at::Tensor& result, const Slab& sum, double scale, bool adds);
  Stream last_stream() const;
  void apply_factors(const Flat& flat);
  void retire_in_flight();
  void zero(const at::Tensor& tensor);

  ModelContext& context_;
  std::vector<FlatState> flats_;
  std::vector<bool> is_staged_;      // By parameter.
  std::vector<at::Tensor> factors_;  // By parameter.
  // The latest reduce keeps its buffer out of the pool, or the next unit would wait to reuse it.
  at::Tensor in_flight_;
  std::vector<at::Tensor> lent_;  // To the latest reduce that needed no buffer.
  Event lent_until_;
  Event reduced_;  // On last_stream().
};

}  // namespace lockstep::internal
