#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace lockstep::internal {

// A bit per rank, so that a set of 1,024 ranks travels in 128 bytes.
struct RankSet {
  std::vector<std::uint64_t> words;

  static RankSet of(int rank);

  void insert(const RankSet& other);
  bool contains(int rank) const;
  bool empty() const { return words.empty(); }
  // In ascending order.
  std::vector<int> list() const;
  // "rank 2", "rank 0 and rank 2", "ranks 0-5, 7".
  std::string describe() const;
};

// 0, 1, ..., count - 1.
std::vector<int> first_ranks(int count);

}  // namespace lockstep::internal
