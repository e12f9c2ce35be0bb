#pragma once

#include <ATen/core/Tensor.h>
#include <utility>
#include <vector>

#include "lockstep/collectives/call_site.h"
#include "lockstep/fsdp/optim/grad_scaler.h"
#include "lockstep/fsdp/pipeline_plan.h"
#include "lockstep/fsdp/sharded_model.h"

namespace lockstep {

/// Runs the layers of a model that was sharded with ShardOptions::pipeline.
///
/// Each call is collective over a team, whose ranks give it the same number of micro-batches. That
/// may be 0. Other teams may have other numbers, make other calls, or have joined. The layers must
/// make no collective call, and use no other sharded model. With several stages, an exception from
/// a layer fails the world.
class Pipeline {
 public:
  /// Not collective. Throws if the model has no PipelinePlan.
  explicit Pipeline(ShardedModel model);

  /// Runs forward and backward. The gradients are as after ShardedModel::backward of each
  /// micro-batch's loss and weight. Returns the sum of those losses on every stage, as a double
  /// scalar on the world's device.
  at::Tensor step(const std::vector<MicroBatch>& micro_batches,
                  CallSite site = CallSite::current()) const;
  /// The same, with gradients that are scaled, and a result that is not.
  at::Tensor step(const std::vector<MicroBatch>& micro_batches, const GradScaler& scaler,
                  CallSite site = CallSite::current()) const;

  /// The same sum, with no gradients.
  at::Tensor evaluate(const std::vector<MicroBatch>& micro_batches,
                      CallSite site = CallSite::current()) const;
  /// Returns the last layer's results on every stage, by micro-batch, with no gradients. If there
  /// is a `finish`, the last stage runs it on them first. It may use the loss's modules.
  std::vector<PipelinePlan::Tensors> forward(const std::vector<MicroBatch>& micro_batches,
                                             const PipelinePlan::Layer& finish = {},
                                             CallSite site = CallSite::current()) const;

  /// How many of the plan's entries each leg has.
  const std::vector<int>& leg_sizes() const;

 private:
  ShardedModel model_;
};

}  // namespace lockstep
