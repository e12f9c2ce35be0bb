#include "lockstep/examples/transformer/data/batch.h"

#include <algorithm>
#include <cstddef>

namespace transformer {
namespace {

std::int64_t length_of(const Row& row) {
  std::int64_t length = 0;
  for (const Sample& sample : row) length += std::ssize(sample.tokens) - 1;
  return length;
}

void append(const Sample& sample, Batch& batch) {
  const auto& [tokens, is_target] = sample;
  batch.inputs.insert(batch.inputs.end(), tokens.begin(), tokens.end() - 1);
  batch.lengths.push_back(std::ssize(tokens) - 1);
  for (std::size_t i = 1; i < tokens.size(); ++i) {
    const bool counts = is_target.empty() || is_target[i];
    batch.targets.push_back(counts ? tokens[i] : kNoTarget);
    batch.target_count += counts ? 1 : 0;
  }
}

}  // namespace

Batch make_batch(const std::vector<Row>& rows) {
  std::int64_t longest = 0;
  for (const Row& row : rows) longest = std::max(longest, length_of(row));
  Batch batch;
  for (const Row& row : rows) {
    for (const Sample& sample : row) append(sample, batch);
    // Attention is causal, so padding at the end needs no mask.
    if (length_of(row) < longest) batch.lengths.push_back(longest - length_of(row));
    ++batch.rows;
    batch.row_lengths.push_back(length_of(row));
    batch.inputs.resize(batch.rows * longest, 0);
    batch.targets.resize(batch.rows * longest, kNoTarget);
  }
  if (std::ranges::all_of(rows, [](const Row& row) { return row.size() == 1; }))
    batch.lengths.clear();
  return batch;
}

}  // namespace transformer
