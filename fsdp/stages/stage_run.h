#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "lockstep/fsdp/engine/engine.h"
#include "lockstep/fsdp/pipeline_plan.h"

namespace lockstep::internal {

struct PipelineCall {
  const char* name;
  std::span<const MicroBatch> micro_batches;
  // Runs after the last layer, if there is one.
  PipelinePlan::Layer finish;
  // Without one, there are only forwards. Only a loss comes with a weight.
  std::function<void(const at::Tensor& root, std::optional<double> weight)> backward{};
  CallSite site;
};

// Collective over the team. Does this stage's tasks, and returns the last stage's results, by
// micro-batch and with no history.
std::vector<PipelinePlan::Tensors> run_stage(Engine& engine, const PipelineCall& call);

}  // namespace lockstep::internal
