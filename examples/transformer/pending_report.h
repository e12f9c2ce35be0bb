#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>

#include "lockstep/collectives/world.h"
#include "lockstep/examples/transformer/report/step_report.h"
#include "lockstep/examples/transformer/router_balance.h"

namespace transformer {

/// The time at which a device gets through the work that it has been given so far.
class Moment {
 public:
  explicit Moment(c10::Device device);

  /// Waits until then, and for no later work.
  double seconds_since(const Moment& earlier) const;

 private:
  std::chrono::steady_clock::time_point on_host_ = std::chrono::steady_clock::now();
  std::shared_ptr<c10::Event> on_device_;
};

/// An active rank's part in a step. The tensors are double scalars on the world's device.
struct LocalStep {
  at::Tensor loss_sum;
  std::int64_t tokens = 0;
  at::Tensor grad_norm;
  double lr = 0;
};

/// What any rank, active or joined, has to say of a step.
struct RankReport {
  std::optional<LocalStep> local;
  double exposed_seconds = 0;
  bool asked_to_stop = false;
  bool autosave_is_due = false;
  std::int64_t replica_traffic_bytes = 0;
};

/// A step's report, on its way from all ranks. Making one does not wait for the device.
class PendingReport {
 public:
  /// Collective, also for joined ranks. `balance` is null without experts, and must outlive this.
  PendingReport(const lockstep::World& world, std::int64_t step, Moment start,
                const RankReport& mine, RouterBalance* balance);

  const Moment& end() const { return end_; }
  /// Waits for the step's end. Returns all of the report but the utilisation.
  StepReport read() const;

 private:
  std::int64_t step_;
  at::Tensor table_;  // On the host, a row for each rank.
  const RouterBalance* balance_;
  at::Tensor router_totals_;  // On the host.
  Moment start_;
  Moment end_;
};

}  // namespace transformer
