#pragma once

#include "lockstep/fsdp/shard_options.h"

namespace lockstep::internal {

// The way to the parts of ShardOptions that users only write.
class OptionsAccess {
 public:
  static const auto& predicates(const ShardOptions& options) { return options.predicates_; }
  static const auto& listed(const ShardOptions& options) { return options.listed_; }
  static const auto& patterns(const ShardOptions& options) { return options.patterns_; }
  static const auto& overrides(const ShardOptions& options) { return options.overrides_; }
  using Way = TensorParallelPlan::Way;
  static const auto& entries(const TensorParallelPlan& plan) { return plan.entries_; }
  static const auto& layers(const PipelinePlan& plan) { return plan.layers_; }
  static const auto& loss(const PipelinePlan& plan) { return plan.loss_; }
};

}  // namespace lockstep::internal
