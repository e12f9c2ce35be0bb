#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "lockstep/examples/transformer/data/batch.h"
#include "lockstep/examples/transformer/data/dataset.h"
#include "lockstep/examples/transformer/data/dealer.h"
#include "lockstep/examples/transformer/data/mock_dataset.h"

namespace transformer {

struct LoaderOptions {
  /// Files and folders, or "mock" alone.
  std::vector<std::string> paths;
  SampleFormat format;
  DealOptions dealing;
  std::int64_t batch_size = 1;
  std::int64_t mock_samples = MockDataset::kEndless;
};

bool is_mock(const std::vector<std::string>& paths);

/// One rank's batches. An epoch's last one may be short.
class Loader {
 public:
  /// Throws if a file cannot be read, or if no rank has a sample.
  Loader(const LoaderOptions& options, int rank, int world_size);

  /// This rank's batches in an epoch, which may be none, and the most that any rank has.
  std::int64_t batch_count() const;
  std::int64_t largest_batch_count() const;
  /// Every rank's samples in an epoch, by rank.
  const std::vector<std::int64_t>& samples_per_rank() const { return dealer_.hand_sizes(); }

  Batch batch(std::int64_t epoch, std::int64_t index);
  /// The first sample of the first file that has one, whichever rank it is dealt to.
  Sample first_sample();

  /// Equal on ranks that agree on which samples there are and on how to deal them.
  std::uint64_t fingerprint() const;

 private:
  std::int64_t batches_for(std::int64_t samples) const;

  LoaderOptions options_;
  std::unique_ptr<Dataset> dataset_;
  Dealer dealer_;
};

}  // namespace transformer
