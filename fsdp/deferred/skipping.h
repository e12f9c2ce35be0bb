#pragma once

#include <ATen/core/Tensor.h>
#include <span>

#include <cstddef>
#include "lockstep/fsdp/deferred/lineage.h"

namespace lockstep::internal {

// Smaller tensors are not deferred, as a lineage takes several kilobytes itself.
inline constexpr std::size_t kSmallestDeferred = 32 << 10;

// For deferred_load. If the operator of `step` need not run until its result is wanted, advances
// the generator as it would have, and returns a tensor that can stand for the result: the one that
// it writes, or an uninitialised one. Otherwise returns an undefined tensor, having changed
// nothing.
at::Tensor skip_operator(const LineageStep& step, std::span<const c10::IValue> arguments,
                         bool writes);

}  // namespace lockstep::internal
