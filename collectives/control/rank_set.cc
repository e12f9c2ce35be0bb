#include "lockstep/collectives/control/rank_set.h"

#include <algorithm>
#include <bit>

#include <numeric>
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace lockstep::internal {
namespace {

constexpr unsigned kWordBits = 64;
// Up to this many are spelt out, so that a search of the logs for "rank 2" finds them.
constexpr std::size_t kSpeltOut = 4;

}  // namespace

RankSet RankSet::of(int rank) {
  RankSet set{std::vector<std::uint64_t>((rank / kWordBits) + 1)};
  set.words.back() = std::uint64_t{1} << (rank % kWordBits);
  return set;
}

void RankSet::insert(const RankSet& other) {
  words.resize(std::max(words.size(), other.words.size()));
  for (std::size_t i = 0; i < other.words.size(); ++i) words[i] |= other.words[i];
}

bool RankSet::contains(int rank) const {
  return rank / kWordBits < words.size() &&
         (words[rank / kWordBits] >> (rank % kWordBits) & 1U) != 0;
}

std::vector<int> RankSet::list() const {
  std::vector<int> ranks;
  for (std::size_t i = 0; i < words.size(); ++i) {
    for (std::uint64_t word = words[i]; word != 0; word &= word - 1) {
      ranks.push_back(static_cast<int>(i * kWordBits) + std::countr_zero(word));
    }
  }
  return ranks;
}

std::string RankSet::describe() const {
  const std::vector<int> ranks = list();
  if (ranks.size() <= kSpeltOut) {
    std::string text;
    for (std::size_t i = 0; i < ranks.size(); ++i) {
      if (i > 0) text += i + 1 == ranks.size() ? " and " : ", ";
      absl::StrAppend(&text, "rank ", ranks[i]);
    }
    return text;
  }
  std::vector<std::string> runs;
  for (std::size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    runs.push_back(absl::StrCat(ranks[first]));
    if (last > first) absl::StrAppend(&runs.back(), "-", ranks[last]);
  }
  return "ranks " + absl::StrJoin(runs, ", ");
}

std::vector<int> first_ranks(int count) {
  std::vector<int> ranks(count);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

}  // namespace lockstep::internal
