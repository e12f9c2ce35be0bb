#pragma once

#include <torch/arg.h>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

namespace lockstep {

namespace internal {
class OptionsAccess;
}  // namespace internal

/// Which weights are cut over the mesh's dimension "tensor". The model's code and its parameters'
/// shapes stay as they are, and its results are the same under any plan.
///
/// A pattern is as in ShardOptions. It matches a submodule with a `weight`, or a matrix itself,
/// such as "*.in_proj_weight". The bias is what has the same name with "bias" for "weight".
class TensorParallelPlan {
 public:
  /// Each rank computes some of the layer's outputs. With `groups`, those are that many runs, each
  /// of which is cut: 3 for fused queries, keys and values.
  TensorParallelPlan& columns(std::string pattern, std::int64_t groups = 1) {
    return add({std::move(pattern), Way::kColumns, groups});
  }
  /// Each rank takes some of the layer's inputs, and the results are summed.
  TensorParallelPlan& rows(std::string pattern) { return add({std::move(pattern), Way::kRows, 1}); }
  /// Of an embedding or a head, [vocabulary, width]. Its size need not divide.
  TensorParallelPlan& vocabulary(std::string pattern) {
    return add({std::move(pattern), Way::kVocabulary, 1});
  }

  /// Whether the weights that `columns` and `rows` name are [inputs, outputs], as GPT-2's are.
  TORCH_ARG(bool, fan_in_fan_out) = false;
  /// With true, what lies between the cut layers is cut along its tokens, and not repeated on each
  /// rank.
  TORCH_ARG(bool, sequence_parallel) = true;

 private:
  friend class internal::OptionsAccess;

  enum class Way : std::uint8_t { kColumns, kRows, kVocabulary };
  struct Entry {
    std::string pattern;
    Way way;
    std::int64_t groups;
  };

  TensorParallelPlan& add(Entry entry) {
    entries_.push_back(std::move(entry));
    return *this;
  }

  std::vector<Entry> entries_;
};

}  // namespace lockstep
