#pragma once

#include <ATen/core/Tensor.h>
#include <cstdint>
#include <utility>

#include "lockstep/examples/transformer/report/step_report.h"
#include "lockstep/tools/transformer/llama_config.h"

namespace transformer {

/// Adds the load-balancing loss to training, and keeps what a step's report says of the routers.
class RouterBalance {
 public:
  RouterBalance(MixtureConfig config, std::int64_t layers)
      : config_(std::move(config)), layers_(layers) {}

  /// Given a micro-batch's sum of cross-entropies over that many `targets`, returns one with the
  /// same value, whose gradient includes the load-balancing loss's.
  at::Tensor add_to(const at::Tensor& loss, const at::Tensor& usage, double targets);

  /// This rank's totals since the last call, on `device`. Ranks' totals add up.
  at::Tensor take_totals(c10::Device device);
  /// From such a sum, on the host.
  RouterReport read(const at::Tensor& totals) const;

 private:
  MixtureConfig config_;
  std::int64_t layers_;
  at::Tensor totals_;  // The weighted loss, its weight, and then the tokens by layer and expert.
};

}  // namespace transformer
