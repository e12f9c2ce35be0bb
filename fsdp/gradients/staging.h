#pragma once

#include <ATen/core/Tensor.h>
#include <cstdint>
#include <span>
#include <vector>

#include "lockstep/fsdp/gradients/held_gradients.h"
#include "lockstep/fsdp/layout/model_context.h"

namespace lockstep::internal {

// This rank's gradients that have not been reduced yet. They are *held* as autograd gives them, and
// *staged* in one buffer per flat when that is to be sent, or added to by later backwards.
class Staging {
 public:
  explicit Staging(ModelContext& context);

  void hold(int parameter, const at::Tensor& gradient);
  // Stages what is held for a flat, for later backwards to add to.
  void accumulate(int flat);
  // The same, for a reduce.
  void stage_to_send(int flat);

  bool has_unreduced(int flat) const {
    return flats_[flat].staged.defined() || !flats_[flat].held.empty();
  }
  // Whether a transport could read all that the flat has from where autograd left it.
  bool can_lend(int flat) const;

  // These two give up all that a flat has. The buffer is the pool's, and in the flat's
  // reduce_dtype.
  FragmentedGradients take_fragments(int flat);
  at::Tensor take_buffer(int flat);
  // A buffer of that kind with no gradient in it.
  at::Tensor zeros(int flat);

  void clear(std::span<const int> parameters);
  std::int64_t unreduced_bytes() const;

 private:
  struct FlatState {
    std::vector<HeldGradient> held;
    at::Tensor staged;  // Zero wherever it has no gradient.
  };

  // `dtype` is for a new buffer.
  void stage(int flat, at::ScalarType dtype);
  at::Tensor acquire(int flat, at::ScalarType dtype);
  void release(const at::Tensor& buffer);
  void zero(const at::Tensor& tensor);

  ModelContext& context_;
  std::vector<FlatState> flats_;
  std::vector<bool> is_staged_;  // By parameter.
};

}  // namespace lockstep::internal
