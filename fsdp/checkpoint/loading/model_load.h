#pragma once

#include <string>
#include <vector>

#include <cstdint>
#include <map>
#include "lockstep/fsdp/checkpoint/loading/tensor_store.h"
#include "lockstep/fsdp/checkpoint/weights.h"
#include "lockstep/fsdp/engine/model_state.h"

namespace lockstep::internal {

// The loading of one model, in two stages, so that all that can be refused is before any change.
class ModelLoad {
 public:
  // What does not count as missing.
  enum class MayLack : std::uint8_t {
    kNothing,
    kAllAdapters,  // But not just some of them.
    kFrozen,
    kFrozenAndLocal,
  };

  // Pairs stored tensors with the model's, also under PEFT's names. Throws if they do not fit. Not
  // collective.
  ModelLoad(ModelState& model, const TensorStore& store, const WeightOptions& options,
            MayLack may_lack);

  bool fills_adapters() const { return fills_adapters_; }

  const WeightReport& report() const { return report_; }
  // Throws if a tied tensor is stored twice with different values, in this rank's share of it.
  void check_ties() const;
  // For the body of a meeting.
  void apply() const;

 private:
  struct Pair {
    at::Tensor target;
    const StoredTensor* source;
    bool transposed;
    std::int64_t first = 0;  // Of a slice.
  };

  // Takes the stored tensors that are slices of parameters out of `unpaired`. Returns the
  // parameters
  // that they fill, and throws if one is filled only in part.
  std::vector<at::Tensor> pair_slices(std::map<std::string, const StoredTensor*>& unpaired,
                                      const WeightOptions& options);
  bool is_excused(const at::Tensor& missing, MayLack may_lack) const;
  // Collective.
  at::Tensor read_on_every_rank(const Pair& pair) const;

  ModelState& model_;
  const TensorStore& store_;
  std::vector<Pair> pairs_;
  std::vector<std::pair<Pair, Pair>> ties_;
  WeightReport report_;
  bool fills_adapters_ = false;
};

}  // namespace lockstep::internal
