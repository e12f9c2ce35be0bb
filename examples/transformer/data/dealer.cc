#include "lockstep/examples/transformer/data/dealer.h"

#include <algorithm>
#include <utility>

#include "lockstep/examples/transformer/data/random.h"
#include "lockstep/tools/transformer/fail.h"

namespace transformer {

Dealer::Dealer(const std::vector<std::int64_t>& samples_per_file, const DealOptions& options,
               int rank, int world_size, Taken taken)
    : options_(options),
      rank_(rank),
      world_size_(world_size),
      taken_(std::move(taken)),
      hand_sizes_(world_size) {
  const bool by_file = options.deal == Deal::kFiles;
  if (taken_.empty()) taken_.resize(by_file ? world_size : 1);
  starts_.assign(taken_.size(), {0});
  for (std::size_t file = 0; file < samples_per_file.size(); ++file) {
    std::vector<std::int64_t>& starts = starts_[file % starts_.size()];
    starts.push_back(starts.back() + samples_per_file[file]);
  }
  for (std::size_t pile = 0; pile < taken_.size(); ++pile) {
    if (taken_[pile] < 0 || left_in(pile) < 0 || (pile > 0 && !by_file)) {
      fail("the position to resume from does not lie within the data");
    }
    if (by_file) hand_sizes_[pile % world_size] += left_in(pile);
  }
  if (by_file) return;
  for (int other = 0; other < world_size; ++other) {
    hand_sizes_[other] = (left_in(0) + world_size - 1 - other) / world_size;
  }
}

SampleId Dealer::sample(std::int64_t epoch, std::int64_t position) const {
  std::uint64_t key = random_bits(options_.seed, epoch);
  std::size_t pile = 0;
  if (options_.deal == Deal::kSamples) {
    position = (position * world_size_) + rank_;
  } else {
    for (pile = rank_; position >= left_in(pile); pile += world_size_) position -= left_in(pile);
    key = random_bits(key, pile);
  }
  const std::vector<std::int64_t>& starts = starts_[pile];
  std::int64_t index = taken_[pile] + position;
  if (options_.shuffle) index = shuffled_index(key, index, starts.back());

  const auto start = std::ranges::upper_bound(starts, index) - 1;
  return {.file = pile + (starts_.size() * (start - starts.begin())), .index = index - *start};
}

Taken Dealer::taken_after(std::int64_t samples) const {
  if (options_.deal == Deal::kSamples) {
    return {taken_[0] + std::min(samples * world_size_, left_in(0))};
  }
  Taken taken = taken_;
  std::vector<std::int64_t> wanted(world_size_, samples);
  for (std::size_t pile = 0; pile < taken.size(); ++pile) {
    const std::int64_t count = std::min(wanted[pile % world_size_], left_in(pile));
    wanted[pile % world_size_] -= count;
    taken[pile] += count;
  }
  return taken;
}

}  // namespace transformer
