#pragma once

#include <cstdint>
#include <vector>

#include "lockstep/examples/transformer/data/dataset.h"
#include "lockstep/examples/transformer/data/random.h"

namespace transformer {

/// One file of random tokens.
class MockDataset : public Dataset {
 public:
  /// More samples than any run can use.
  static constexpr std::int64_t kEndless = std::int64_t{1} << 60;

  MockDataset(std::int64_t samples, SampleFormat format, std::uint64_t seed)
      : samples_(samples), format_(format), seed_(seed) {}

  std::vector<std::int64_t> samples_per_file() const override { return {samples_}; }

  Row read(SampleId id) override {
    const std::uint64_t key = random_bits(seed_, id.index);
    Tokens tokens(format_.seq_len + 1);
    for (std::int64_t i = 0; i <= format_.seq_len; ++i) {
      tokens[i] = static_cast<std::int64_t>(random_bits(key, i) % format_.vocab_size);
    }
    return {Sample{tokens}};
  }

 private:
  std::int64_t samples_;
  SampleFormat format_;
  std::uint64_t seed_;
};

}  // namespace transformer
