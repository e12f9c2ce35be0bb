#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>

#include "lockstep/collectives/profiler.h"
#include "lockstep/collectives/world.h"
#include "lockstep/examples/transformer/report/step_report.h"

namespace transformer {

/// An active rank's part in a step. The tensors are double scalars on the world's device.
struct LocalStep {
  at::Tensor loss_sum;
  std::int64_t tokens = 0;
  at::Tensor grad_norm;
  double lr = 0;
};

/// Collective, also for joined ranks, which have no `local`. Returns all of the report but the
/// step's number, duration and utilisation. This is the only place in a step where a host waits for
/// its device.
StepReport gather_report(const lockstep::World& world, lockstep::Profiler& profiler,
                         const std::optional<LocalStep>& local, bool asked_to_stop);

}  // namespace transformer
