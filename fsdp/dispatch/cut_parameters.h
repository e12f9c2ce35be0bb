// A parameter that is cut or spread keeps its whole shape in the module, over a storage with no
// memory. An operator gets a cut tensor in its place, whose part is the box in the flat.

#pragma once

#include <ATen/core/Tensor.h>

#include "lockstep/fsdp/libtorch/paged_storage.h"

namespace lockstep::internal {

// Such a parameter, or a view of it.
inline bool stands_for_whole(const at::Tensor& tensor) {
  return is_paged(tensor) && PagedStorage::of(tensor).cut_parameter();
}

bool is_spread(const at::Tensor& view);

// Its gradient goes to the parameter, as a cut tensor too.
at::Tensor as_cut_tensor(const at::Tensor& view);

// Not collective. The whole parameter's master values, and the same view of them.
std::pair<at::Tensor, at::Tensor> masters_behind(const at::Tensor& view);
// Collective. Keeps this rank's box of such values.
void write_masters(const at::Tensor& view, const at::Tensor& whole);

}  // namespace lockstep::internal
