#include "lockstep/examples/transformer/data/batch.h"

#include <iterator>

namespace transformer {

Batch make_batch(const std::vector<Sample>& samples, std::int64_t seq_len) {
  Batch batch;
  for (const Sample& sample : samples) {
    ++batch.rows;
    batch.target_count += std::ssize(sample) - 1;
    batch.inputs.insert(batch.inputs.end(), sample.begin(), sample.end() - 1);
    batch.targets.insert(batch.targets.end(), sample.begin() + 1, sample.end());
    // Attention is causal, so padding at the end needs no mask.
    batch.inputs.resize(batch.rows * seq_len, 0);
    batch.targets.resize(batch.rows * seq_len, kNoTarget);
  }
  return batch;
}

}  // namespace transformer
