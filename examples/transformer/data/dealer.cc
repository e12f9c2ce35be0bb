#include "lockstep/examples/transformer/data/dealer.h"

#include <algorithm>
#include <cstddef>

#include "lockstep/examples/transformer/data/random.h"

namespace transformer {

Dealer::Dealer(const std::vector<std::int64_t>& samples_per_file, const DealOptions& options,
               int rank, int world_size)
    : options_(options),
      rank_(rank),
      world_size_(world_size),
      file_starts_{0},
      hand_sizes_(world_size) {
  const bool by_file = options.deal == Deal::kFiles;
  for (std::size_t file = 0; file < samples_per_file.size(); ++file) {
    const auto owner = static_cast<int>(file % world_size);
    const bool drawn_from = !by_file || owner == rank;
    file_starts_.push_back(file_starts_.back() + (drawn_from ? samples_per_file[file] : 0));
    if (by_file) hand_sizes_[owner] += samples_per_file[file];
  }
  if (by_file) return;
  for (int other = 0; other < world_size; ++other) {
    hand_sizes_[other] = (file_starts_.back() + world_size - 1 - other) / world_size;
  }
}

SampleId Dealer::sample(std::int64_t epoch, std::int64_t position) const {
  std::uint64_t key = random_bits(options_.seed, epoch);
  std::int64_t index = position;
  if (options_.deal == Deal::kSamples) {
    index = (position * world_size_) + rank_;
  } else {
    key = random_bits(key, rank_);
  }
  if (options_.shuffle) index = shuffled_index(key, index, file_starts_.back());

  const auto start = std::ranges::upper_bound(file_starts_, index) - 1;
  return {.file = static_cast<std::size_t>(start - file_starts_.begin()), .index = index - *start};
}

}  // namespace transformer
