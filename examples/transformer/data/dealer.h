#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "lockstep/examples/transformer/data/dataset.h"

namespace transformer {

enum class Deal : std::uint8_t {
  kSamples,  ///< Ranks take turns at one order, which does not depend on how many they are.
  kFiles,    ///< File i goes to rank i mod N.
};

struct DealOptions {
  Deal deal = Deal::kSamples;
  bool shuffle = false;
  std::uint64_t seed = 0;
};

/// How much of an epoch has been used: the samples taken from each *pile*, or nothing at its start.
/// Under Deal::kSamples there is one pile. Under Deal::kFiles there is one for each rank that began
/// the epoch, and if it goes on with N ranks, pile i is rank i mod N's.
using Taken = std::vector<std::int64_t>;

/// Says which samples a rank takes in the rest of an epoch, its *hand*. Nothing is padded or
/// dropped, so hands differ in size. A dealer never changes, and keeps nothing per sample.
class Dealer {
 public:
  /// Throws if `taken` cannot be of these files.
  Dealer(const std::vector<std::int64_t>& samples_per_file, const DealOptions& options, int rank,
         int world_size, Taken taken = {});

  std::int64_t hand_size() const { return hand_sizes_[rank_]; }
  /// Every rank's, by rank.
  const std::vector<std::int64_t>& hand_sizes() const { return hand_sizes_; }

  /// Returns the sample at `position`, below hand_size(), of this rank's hand.
  SampleId sample(std::int64_t epoch, std::int64_t position) const;
  /// Once every rank has used this many of its hand, or all of it.
  Taken taken_after(std::int64_t samples) const;

 private:
  std::int64_t left_in(std::size_t pile) const { return starts_[pile].back() - taken_[pile]; }

  DealOptions options_;
  int rank_;
  int world_size_;
  Taken taken_;
  // By pile: where each of its files starts among its samples, and then their number.
  std::vector<std::vector<std::int64_t>> starts_;
  std::vector<std::int64_t> hand_sizes_;
};

}  // namespace transformer
