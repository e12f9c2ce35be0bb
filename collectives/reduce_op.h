#pragma once

#include <cstdint>

namespace lockstep {

/// How the ranks' values combine. kMean divides by the number of active ranks and needs a
/// floating-point tensor. The bitwise kinds need an integer or boolean one.
enum class ReduceOp : std::uint8_t { kSum, kMean, kProduct, kMin, kMax, kBitAnd, kBitOr, kBitXor };

}  // namespace lockstep
