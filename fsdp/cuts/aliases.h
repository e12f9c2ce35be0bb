// Views and writes. A view with a rule is a view of the part, so libtorch keeps the two together.
// Any other is a view of a *mirror*: a gathered copy of its base, which every write brings up to
// date.

#pragma once

#include <ATen/core/Tensor.h>
#include <memory>
#include <vector>

#include "lockstep/fsdp/cuts/cut_tensor.h"

namespace lockstep::internal {

struct Mirror {
  at::Tensor base;  // Cut.
  at::Tensor whole;
};

// Cut tensors that share their elements.
struct Aliases {
  std::vector<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>> tensors;
  std::vector<std::weak_ptr<Mirror>> mirrors;
};

// Both are cut tensors.
void note_view(const at::Tensor& view, const at::Tensor& base);
// Collective. Its whole has the strides that `base` claims.
std::shared_ptr<Mirror> make_mirror(const at::Tensor& base);
// Collective if there are mirrors. Call it when a cut tensor's part has been written.
void spread_write(const at::Tensor& written);

}  // namespace lockstep::internal
