#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace transformer {

using Tokens = std::vector<std::int64_t>;

/// Each token but the first is predicted from those before it.
struct Sample {
  Tokens tokens;
  /// Which predictions count, by token. If empty, all do.
  std::vector<bool> is_target{};
};

/// What goes into one row of a batch: a sample, or several that were packed.
using Row = std::vector<Sample>;

struct SampleId {
  std::size_t file = 0;
  std::int64_t index = 0;

  std::strong_ordering operator<=>(const SampleId&) const = default;
};

struct SampleFormat {
  /// The most targets in a sample.
  std::int64_t seq_len = 0;
  std::int64_t vocab_size = 0;
  /// Of the tokens in files that do not say, or 0 if the user has not said either.
  int token_bits = 0;
};

/// Files of samples, to be read in any order.
class Dataset {
 public:
  virtual ~Dataset() = default;

  virtual std::vector<std::int64_t> samples_per_file() const = 0;
  /// Each sample has at least 2 tokens, and together they have at most seq_len predictions.
  virtual Row read(SampleId id) = 0;
};

}  // namespace transformer
