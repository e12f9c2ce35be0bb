#include "lockstep/examples/transformer/data/random.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <utility>

namespace transformer {
namespace {

constexpr int kFeistelRounds = 6;
// Narrower halves would shuffle a few samples unevenly.
constexpr int kMinHalfBits = 4;

// One step of SplitMix64.
std::uint64_t mix(std::uint64_t bits) {
  bits += 0x9e3779b97f4a7c15;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

// A bijection on the numbers of 2 * half_bits bits.
std::uint64_t feistel(std::uint64_t key, std::uint64_t value, int half_bits) {
  const std::uint64_t mask = (std::uint64_t{1} << half_bits) - 1;
  std::uint64_t left = value >> half_bits;
  std::uint64_t right = value & mask;
  for (int round = 0; round < kFeistelRounds; ++round) {
    left ^= random_bits(random_bits(key, round), right) & mask;
    std::swap(left, right);
  }
  return (left << half_bits) | right;
}

}  // namespace

std::uint64_t random_bits(std::uint64_t key, std::uint64_t position) {
  return mix(mix(key) ^ position);
}

std::int64_t shuffled_index(std::uint64_t key, std::int64_t position, std::int64_t size) {
  const auto limit = static_cast<std::uint64_t>(size);
  const int half_bits = std::max(kMinHalfBits, (std::bit_width(limit) + 1) / 2);
  // Following a bijection's cycle until it is back in range gives a bijection on the range.
  auto index = static_cast<std::uint64_t>(position);
  do {
    index = feistel(key, index, half_bits);
  } while (index >= limit);
  return static_cast<std::int64_t>(index);
}

}  // namespace transformer
