#pragma once

#include <cstdint>
#include <vector>

#include "lockstep/examples/transformer/data/dataset.h"

namespace transformer {

/// The target of padding and of prompts, which the loss leaves out.
inline constexpr std::int64_t kNoTarget = -100;

/// Samples padded to equal length. `inputs` and `targets` are [rows, seq_len], row by row.
struct Batch {
  std::int64_t rows = 0;
  std::vector<std::int64_t> inputs;
  std::vector<std::int64_t> targets;
  /// The targets that are not kNoTarget.
  std::int64_t target_count = 0;
};

Batch make_batch(const std::vector<Sample>& samples, std::int64_t seq_len);

}  // namespace transformer
