// The ways between whole tensors and parts. All are differentiable, and collective where they must
// be. A whole tensor has its whole gradient on every teammate.

#pragma once

#include <ATen/core/Tensor.h>
#include <cstdint>

#include "lockstep/fsdp/cuts/cut.h"
#include "lockstep/fsdp/cuts/team_axis.h"

namespace lockstep::internal {

// An ordinary tensor with the same values.
at::Tensor make_whole(const at::Tensor& tensor);
// It may still be cut along the tensor axis, if it was not along this one.
at::Tensor whole_along(const at::Tensor& tensor, const TeamAxis& axis);

// This rank's part under `cut`, however the tensor is cut now, or if it is not.
at::Tensor part_under(const at::Tensor& tensor, const AxisRef& axis, const Cut& cut);
// From a part under one cut, of a dimension of that `size`, to the part under another.
at::Tensor recut(const at::Tensor& part, const AxisRef& axis, const Cut& from, std::int64_t size,
                 const Cut& to);

// The whole tensor, as an operand of work that is cut. Each rank then has a term of its gradient,
// and backward sums them: once, if several operators follow each other with the same operand.
TeamAxis::Shared share(const at::Tensor& tensor, const AxisRef& axis);
inline at::Tensor shared(const at::Tensor& tensor, const AxisRef& axis) {
  return share(tensor, axis).whole;
}

// The sum of the ranks' terms, whole or cut. These may overwrite `terms`, if it `is_spare`.
at::Tensor summed(const at::Tensor& terms, const AxisRef& axis, bool is_spare);
at::Tensor summed_part(const at::Tensor& terms, const AxisRef& axis, const Cut& cut, bool is_spare);

}  // namespace lockstep::internal
