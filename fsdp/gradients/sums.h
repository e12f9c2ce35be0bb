#pragma once

#include <ATen/core/Tensor.h>
#include <cstdint>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "lockstep/fsdp/gradients/gradient.h"
#include "lockstep/fsdp/layout/model_context.h"

namespace lockstep::internal {

// Each flat's *sum*: this rank's shard of the undivided total of its gradients, over all ranks and
// all backwards since it was cleared.
class Sums {
 public:
  explicit Sums(ModelContext& context);

  // Whose gradients a sum includes.
  enum class Covers : std::uint8_t {
    kNothing,      // It has old values, which the next reduce overwrites.
    kThisReplica,  // The replicas' sums have yet to be added up.
    kEveryRank,
  };
  Covers covers(int flat) const { return flats_[flat].covers; }

  // For a reduce, after which the sum will cover that much. Returns the sum, with every factor
  // applied.
  const Slab& open(int flat, Covers after);
  // For adding the replicas' sums up. They have the same factors, which can therefore wait.
  const Slab& open_to_replicas(int flat);

  // In a sum that covers this replica. Returns those of the parameters whose sums have been added
  // to since the
  // last call, for the caller to give each replica their mean.
  std::vector<Slab> take_to_average(std::span<const int> parameters);

  // The parameter's flat must have been reduced.
  Gradient gradient(int parameter, double scale) const;
  // Multiplies their sums by a scalar tensor. This is put off, so that an optimizer can fold it
  // into its own pass.
  void multiply(std::span<const Gradient> gradients, const at::Tensor& factor);
  // For a sum that is about to be replaced. A step that was to be skipped still is.
  void forget_factor(int parameter);

  // `await_reduces` is called before a sum is written.
  void clear(std::span<const int> parameters, absl::FunctionRef<void()> await_reduces);
  std::int64_t bytes() const;

 private:
  struct FlatState {
    Slab sum;
    Covers covers = Covers::kNothing;
  };

  Slab sum_of(int parameter) const;
  void apply_factors(const Flat& flat);

  ModelContext& context_;
  std::vector<FlatState> flats_;
  std::vector<at::Tensor> factors_;  // By parameter.
  std::vector<bool> is_averaged_;
};

}  // namespace lockstep::internal
