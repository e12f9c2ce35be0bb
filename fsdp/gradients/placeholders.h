#pragma once

#include <memory>
#include <vector>

#include "lockstep/fsdp/layout/layout.h"

namespace lockstep::internal {

// What grad() holds for a sharded parameter. Were it undefined, stock optimizers and clipping would
// skip the parameter without a word; on a placeholder every real operator throws. Placeholders also
// reveal a Module::zero_grad(), which resets or zeroes them.
class Placeholders {
 public:
  Placeholders(const Layout& layout, std::weak_ptr<PagedModel> model, c10::Device device);

  // The user has called zero_() on a placeholder.
  void note_zeroed(const at::Tensor& placeholder);
  // The parameters whose gradients the user has cleared since the last call. Puts their
  // placeholders back, and gives one to every parameter that has been unfrozen.
  std::vector<int> take_cleared();
  bool has_cleared() const;

  [[noreturn]] static void refuse_use();

 private:
  enum class State : std::uint8_t { kAbsent, kPlaced, kZeroed };

  bool is_cleared(int parameter) const;

  const Layout& layout_;
  c10::intrusive_ptr<PagedStorage> storage_;
  std::vector<State> states_;
};

}  // namespace lockstep::internal
