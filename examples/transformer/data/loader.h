#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include <optional>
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
  /// Whether examples share rows. A row then counts as one sample.
  bool packs = false;
  std::int64_t mock_samples = MockDataset::kEndless;
};

bool is_mock(const std::vector<std::string>& paths);
/// The most predictions in any example of the files, or 0.
std::int64_t longest_example(const std::vector<std::string>& paths, SampleFormat format);

/// A point in the data, which means the same for any number of ranks.
struct DataPosition {
  std::int64_t epoch = 0;
  Taken taken{};
};

/// One rank's batches in a *pass*: an epoch, or what is left of it. The last one may be short.
class Loader {
 public:
  /// Throws if a file cannot be read, or if no rank has a sample.
  Loader(const LoaderOptions& options, int rank, int world_size);

  /// Starts a pass. The first is epoch 0.
  void seek(const DataPosition& position);
  /// Where all ranks stand once each has used this many batches of the pass, or has run out.
  DataPosition position_after(std::int64_t batches) const;
  std::int64_t epoch() const { return start_.epoch; }

  /// This rank's batches in the pass, which may be none, and the most that any rank has.
  std::int64_t batch_count() const;
  std::int64_t largest_batch_count() const;
  /// The same, for a whole epoch.
  std::int64_t largest_batch_count_per_epoch() const;
  /// Every rank's samples in a whole epoch, by rank.
  std::vector<std::int64_t> samples_per_rank() const { return deal({}).hand_sizes(); }

  /// Whether any file is read a token per byte.
  bool has_text() const;
  /// The share of the packed rows that is left empty, if there are any.
  std::optional<double> padding() const;

  Batch batch(std::int64_t index);
  /// In the order of the files, whichever rank it is dealt to. After the last comes the first
  /// again.
  Row row(std::int64_t index);

  /// Equal for loaders that agree on how many samples there are and on their order. Checkpoints
  /// store it.
  std::uint64_t fingerprint() const;
  /// Equal for loaders whose files hold the same. Checkpoints store it too.
  std::uint64_t content() const { return content_; }

 private:
  Dealer deal(const Taken& taken) const;
  std::int64_t batches_for(std::int64_t samples) const;

  LoaderOptions options_;
  int rank_;
  int world_size_;
  std::unique_ptr<Dataset> dataset_;
  std::uint64_t content_;
  DataPosition start_;
  Dealer dealer_;
};

}  // namespace transformer
