#include "lockstep/collectives/control/tally.h"

#include <algorithm>
#include <utility>

namespace lockstep::internal {

Tally::Tally(std::span<const double> values) {
  for (const double value : values) append(value);
}

void Tally::append(double value, std::size_t count) {
  if (count == 0) return;
  if (values_.empty() || values_.back() != value) {
    values_.push_back(value);
    counts_.push_back(0);
  }
  counts_.back() += count;
}

void Tally::add(const Tally& other) {
  Tally sum;
  Tally rest = other;
  std::size_t mine = 0;
  std::size_t theirs = 0;
  while (mine < values_.size() && theirs < rest.values_.size()) {
    const std::uint64_t count = std::min(counts_[mine], rest.counts_[theirs]);
    sum.append(values_[mine] + rest.values_[theirs], count);
    counts_[mine] -= count;
    rest.counts_[theirs] -= count;
    if (counts_[mine] == 0) ++mine;
    if (rest.counts_[theirs] == 0) ++theirs;
  }
  for (; mine < values_.size(); ++mine) sum.append(values_[mine], counts_[mine]);
  for (; theirs < rest.values_.size(); ++theirs)
    sum.append(rest.values_[theirs], rest.counts_[theirs]);
  *this = std::move(sum);
}

std::vector<double> Tally::values(std::size_t count) const {
  std::vector<double> all;
  for (std::size_t i = 0; i < values_.size() && all.size() < count; ++i) {
    all.insert(all.end(), counts_[i], values_[i]);
  }
  all.resize(count);
  return all;
}

}  // namespace lockstep::internal
