#pragma once

#include <ATen/core/ivalue.h>
#include <optional>
#include <span>

#include "lockstep/fsdp/dispatch/pins.h"
#include "lockstep/fsdp/dispatch/product.h"

namespace lockstep::internal {

// LoRA, around one operator. A product gets the low-rank term added to its result. Any other
// operator is given the sum of the weight and its update, which costs more and is as right.
class Adaptation {
 public:
  // While one lives, no operator on this thread is adapted.
  class Pause {
   public:
    Pause();
    Pause(const Pause&) = delete;
    Pause& operator=(const Pause&) = delete;
    ~Pause();

   private:
    bool was_paused_;
  };

  // Adds the adapters of the weights among `arguments` to any `pins`, which have those weights.
  Adaptation(const OperatorTraits& traits, std::span<const c10::IValue> arguments, Pins* pins);

  // These need a Pause, or the pins acquired and paging off. The first comes before the casts, and
  // the second after.
  void replace_weights(std::span<c10::IValue> arguments) const;
  void note_input(std::span<const c10::IValue> arguments);
  void add_to_result(std::span<c10::IValue> results) const;

 private:
  bool applies_ = false;
  std::optional<Product> product_;
  at::Tensor input_;
};

}  // namespace lockstep::internal
