#pragma once

#include <ATen/core/Tensor.h>
#include <cstdint>

#include "lockstep/fsdp/cuts/cut.h"
#include "lockstep/fsdp/cuts/team_axis.h"

namespace lockstep::internal {

// Indices into a vocabulary that is cut, as indices into this rank's part of it.
struct OwnClasses {
  OwnClasses(const at::Tensor& whole, const Cut& cut, std::int64_t classes, const TeamAxis& axis)
      : first(cut.begin(classes, axis.member(), axis.members())) {
    const std::int64_t end = cut.begin(classes, axis.member() + 1, axis.members());
    // One that is beyond the vocabulary stays so, for the operator to refuse.
    is_elsewhere = whole.ge(0)
                       .logical_and_(whole.lt(classes))
                       .logical_and_(whole.lt(first).logical_or_(whole.ge(end)));
    indices = whole.sub(first).masked_fill_(is_elsewhere, 0);
  }

  std::int64_t first;
  at::Tensor is_elsewhere;
  at::Tensor indices;
};

}  // namespace lockstep::internal
