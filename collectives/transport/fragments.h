// Reductions of an array that lies in fragments, a piece at a time. Offsets are in bytes.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>
#include <span>

#include "lockstep/collectives/transport/transport.h"

namespace lockstep::internal {

// Copies some of the array that `fragments` make up.
void read_fragments(std::span<const Fragment> fragments, std::int64_t begin, std::int64_t bytes,
                    std::byte* into);
// Where those bytes lie, if one fragment has them all. Otherwise null.
const std::byte* find_in_one_fragment(std::span<const Fragment> fragments, std::int64_t begin,
                                      std::int64_t bytes);

// This rank's part of a reduction. Each piece's running total stays in cache, and the result is
// written once.
struct PartReduction {
  std::span<const Fragment> own;
  std::int64_t begin;  // Of the part, in the array.
  at::Tensor into;     // It may be the part itself.
  ReduceOp op;
  bool adds;
  std::byte* total;  // Room for a piece.

  // Takes in a peer's values for the piece at `offset` of the part. All peers' come in a row.
  void take(std::int64_t offset, std::span<const std::byte> values, bool is_first,
            bool is_last) const;
};

}  // namespace lockstep::internal
