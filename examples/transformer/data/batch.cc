#include "lockstep/examples/transformer/data/batch.h"

#include <cstddef>

namespace transformer {

Batch make_batch(const std::vector<Sample>& samples, std::int64_t seq_len) {
  Batch batch;
  for (const auto& [tokens, is_target] : samples) {
    ++batch.rows;
    batch.inputs.insert(batch.inputs.end(), tokens.begin(), tokens.end() - 1);
    for (std::size_t i = 1; i < tokens.size(); ++i) {
      const bool counts = is_target.empty() || is_target[i];
      batch.targets.push_back(counts ? tokens[i] : kNoTarget);
      batch.target_count += counts ? 1 : 0;
    }
    // Attention is causal, so padding at the end needs no mask.
    batch.inputs.resize(batch.rows * seq_len, 0);
    batch.targets.resize(batch.rows * seq_len, kNoTarget);
  }
  return batch;
}

}  // namespace transformer
