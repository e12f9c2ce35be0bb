#pragma once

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

/// Says which samples a rank takes in an epoch, its *hand*. Nothing is padded or dropped, so hands
/// differ in size. A dealer has no state and keeps nothing per sample.
class Dealer {
 public:
  Dealer(const std::vector<std::int64_t>& samples_per_file, const DealOptions& options, int rank,
         int world_size);

  std::int64_t hand_size() const { return hand_sizes_[rank_]; }
  /// Every rank's, by rank.
  const std::vector<std::int64_t>& hand_sizes() const { return hand_sizes_; }

  /// Returns the sample at `position`, below hand_size(), of this rank's hand.
  SampleId sample(std::int64_t epoch, std::int64_t position) const;

 private:
  DealOptions options_;
  int rank_;
  int world_size_;
  // Where each file starts among the samples that this rank draws from, and then their number.
  std::vector<std::int64_t> file_starts_;
  std::vector<std::int64_t> hand_sizes_;
};

}  // namespace transformer
