#pragma once

#include <cstdint>
#include <utility>
#include "lockstep/fsdp/shard_options.h"

namespace lockstep::internal {

// The way to the parts of ShardOptions that users only write.
class OptionsAccess {
 public:
  static const auto& predicates(const ShardOptions& options) { return options.predicates_; }
  static const auto& listed(const ShardOptions& options) { return options.listed_; }
  static const auto& patterns(const ShardOptions& options) { return options.patterns_; }
  static const auto& overrides(const ShardOptions& options) { return options.overrides_; }
  static const auto& cuts(const ShardOptions& options) { return options.cuts_; }

  // Cuts a parameter along `dimension`, over the mesh's dimension "tensor". The module is left with
  // this rank's box of it, and must itself exchange activations with its Team.
  static void cut(ShardOptions& options, at::Tensor parameter, std::int64_t dimension) {
    options.cuts_.emplace_back(std::move(parameter), dimension);
  }
};

}  // namespace lockstep::internal
