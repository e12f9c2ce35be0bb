#pragma once

#include <torch/optim/adamw.h>

#include "lockstep/fsdp/optim/optimizer.h"

namespace lockstep {

/// torch::optim::AdamW as one fused pass over each shard, which also divides and clips.
class AdamW : public Optimizer {
 public:
  /// Collective, over all ranks: none may have joined. Optimizes all of the model's parameters.
  explicit AdamW(const ShardedModel& model, const torch::optim::AdamWOptions& options = {},
                 CallSite site = CallSite::current());
  /// Collective, likewise. Groups that have no AdamWOptions of their own get `defaults`.
  AdamW(const ShardedModel& model, const ParamGroups& groups,
        const torch::optim::AdamWOptions& defaults = {}, CallSite site = CallSite::current());
};

}  // namespace lockstep
