#pragma once

#include <cstdint>
#include <vector>

#include "lockstep/examples/transformer/data/dataset.h"

namespace transformer {

/// The target of padding and of prompts, which the loss leaves out.
inline constexpr std::int64_t kNoTarget = -100;

/// Rows padded to the longest. `inputs` and `targets` are [rows, length], row by row.
struct Batch {
  std::int64_t rows = 0;
  std::vector<std::int64_t> inputs;
  std::vector<std::int64_t> targets;
  /// The targets that are not kNoTarget.
  std::int64_t target_count = 0;
  /// Of the samples and of each row's padding, in order. Empty unless some row has several samples.
  std::vector<std::int64_t> lengths;
  /// Of each row, without its padding.
  std::vector<std::int64_t> row_lengths;
};

Batch make_batch(const std::vector<Row>& rows);

}  // namespace transformer
