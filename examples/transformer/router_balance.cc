#include "lockstep/examples/transformer/router_balance.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>

#include "lockstep/examples/transformer/model/mixture.h"

namespace transformer {

at::Tensor RouterBalance::add_to(const at::Tensor& loss, const at::Tensor& usage, double targets) {
  if (!c10::GradMode::is_enabled()) return loss;
  const at::Tensor balance = load_balancing_loss(usage, config_) * targets;
  const at::Tensor own = at::cat({balance.detach().view(1), usage.new_full({1}, targets),
                                  usage.detach().select(1, 0).flatten()})
                             .to(at::kDouble);
  totals_ = totals_.defined() ? totals_ + own : own;
  if (config_.loss_weight == 0) return loss;
  return loss + ((balance - balance.detach()) * config_.loss_weight);
}

at::Tensor RouterBalance::take_totals(c10::Device device) {
  if (totals_.defined()) return std::exchange(totals_, {});
  return at::zeros({2 + (layers_ * config_.experts)}, at::dtype(at::kDouble).device(device));
}

RouterReport RouterBalance::read(const at::Tensor& totals) const {
  const at::Tensor tokens = totals.slice(0, 2).view({layers_, config_.experts});
  const at::Tensor shares = tokens.sum(0) / tokens.sum();
  return {
      .loss = (totals[0] / totals[1]).item<double>(),
      .load = {shares.const_data_ptr<double>(), shares.const_data_ptr<double>() + config_.experts},
      .imbalance = (tokens.amax(1) / tokens.mean(1)).max().item<double>()};
}

}  // namespace transformer
