// Randomness that is a pure function of a key and a position. It takes no memory, is the same on
// every rank and platform, and can be entered at any point.
#pragma once

#include <cstdint>

namespace transformer {

/// Returns 64 random bits.
std::uint64_t random_bits(std::uint64_t key, std::uint64_t position);

/// Returns what is at `position` in a shuffle of 0 to size - 1.
std::int64_t shuffled_index(std::uint64_t key, std::int64_t position, std::int64_t size);

}  // namespace transformer
