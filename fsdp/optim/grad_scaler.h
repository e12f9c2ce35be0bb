#pragma once

#include <ATen/core/Tensor.h>
#include <torch/arg.h>

#include <cstdint>
#include <memory>
#include <utility>

#include "lockstep/fsdp/optim/optimizer.h"

namespace lockstep {

namespace internal {
class ShardedScaler;
}  // namespace internal

struct GradScalerOptions {
  TORCH_ARG(double, init_scale) = 65536;
  /// The scale grows after `growth_interval` updates in a row without an overflow, and backs off
  /// after each one with.
  TORCH_ARG(double, growth_factor) = 2;
  TORCH_ARG(double, backoff_factor) = 0.5;
  TORCH_ARG(std::int64_t, growth_interval) = 2000;
  /// With false, nothing is scaled and step() just steps, so that one loop serves every precision.
  TORCH_ARG(bool, enabled) = true;
};

/// Dynamic loss scaling for fp16, used as PyTorch's GradScaler is:
///
///     sharded.backward(scaler.scale(loss), weight);
///     scaler.unscale_(optimizer);  // only before clipping or reading gradients
///     scaler.step(optimizer);
///     scaler.update();
///
/// An overflow on any rank skips the step on all. The scale stays on the device, and the same on
/// all ranks, joined ones included.
class GradScaler {
 public:
  /// Collective, over all ranks: none may have joined. Inside a Join, keep it until finish() has
  /// returned.
  explicit GradScaler(const World& world, const GradScalerOptions& options = {},
                      CallSite site = CallSite::current());
  GradScaler(GradScaler&& other) noexcept;
  GradScaler& operator=(GradScaler&& other) noexcept;
  GradScaler(const GradScaler&) = delete;
  GradScaler& operator=(const GradScaler&) = delete;
  ~GradScaler();

  /// Returns `loss` times the scale, in float at least. Not collective.
  at::Tensor scale(const at::Tensor& loss) const;

  /// Collective. Divides the gradients of the optimizer's parameters by the scale, and looks for an
  /// overflow. Call it at most once per step, after the last backward.
  void unscale_(Optimizer& optimizer, CallSite site = CallSite::current());
  /// Collective. Unscales, if that has not been done, and steps. After an overflow the step changes
  /// no parameter and no state, though step_count() advances.
  void step(Optimizer& optimizer, CallSite site = CallSite::current());
  /// Collective. Adjusts the scale. Call it once all optimizers have stepped.
  void update(CallSite site = CallSite::current());

  /// A double scalar on the world's device.
  at::Tensor get_scale() const;

 private:
  friend class Checkpointer;
  // The scale, and the updates since it last changed or overflowed. Undefined if not enabled.
  std::pair<at::Tensor, at::Tensor> state() const;

  std::unique_ptr<internal::ShardedScaler> impl_;
};

}  // namespace lockstep
