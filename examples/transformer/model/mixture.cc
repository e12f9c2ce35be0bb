#include "lockstep/examples/transformer/model/mixture.h"

#include <torch/utils.h>

#include "lockstep/operators/fused.h"

namespace transformer {
namespace {

lockstep::Experts gated_experts(const LlamaConfig& config, bool fused) {
  const MixtureConfig& mixture = *config.mixture;
  const auto stack = [&](std::int64_t outputs, std::int64_t inputs) {
    return torch::empty({mixture.experts, outputs, inputs}).normal_(0, config.initializer_range);
  };
  const bool is_mixtral = mixture.has_mixtral_names;
  std::vector<lockstep::ExpertWeight> weights{
      {"gate_up_proj",
       stack(2 * mixture.intermediate_size, config.hidden_size),
       {is_mixtral ? "w1.weight" : "gate_proj.weight",
        is_mixtral ? "w3.weight" : "up_proj.weight"}},
      {"down_proj",
       stack(config.hidden_size, mixture.intermediate_size),
       {is_mixtral ? "w2.weight" : "down_proj.weight"}}};
  return lockstep::Experts(
      std::move(weights), [fused](const at::Tensor& rows, const lockstep::LocalExperts& own) {
        const std::vector<at::Tensor> halves = own.linear(rows, "gate_up_proj").chunk(2, 1);
        return own.linear(
            fused ? lockstep::swiglu(halves[0], halves[1]) : torch::silu(halves[0]) * halves[1],
            "down_proj");
      });
}

}  // namespace

MixtureImpl::MixtureImpl(const LlamaConfig& config, bool fused)
    : config(*config.mixture),
      gate(register_module(
          "gate", Projection(config.hidden_size, config.mixture->experts, config.initializer_range,
                             ProjectionImpl::Order::kOutputsFirst, /*has_bias=*/false))),
      experts(register_module("experts", gated_experts(config, fused))) {}

Routed MixtureImpl::forward(const at::Tensor& x, const at::Tensor& is_real) {
  const double noise = is_training() ? config.jitter_noise : 0;
  const at::Tensor tokens = noise > 0 ? x * torch::empty_like(x).uniform_(1 - noise, 1 + noise) : x;
  const at::Tensor logits = gate(tokens);
  const at::Tensor odds =
      logits.to(c10::promoteTypes(logits.scalar_type(), at::kFloat)).softmax(-1);
  auto [gates, choices] = odds.topk(config.chosen);
  if (config.normalises_gates) gates = gates / gates.sum(-1, /*keepdim=*/true);

  const at::Tensor each = torch::arange(config.experts, at::dtype(at::kLong).device(x.device()));
  at::Tensor usage = torch::cat(
      {choices.unsqueeze(-1).eq(each).sum(2, /*keepdim=*/false, odds.scalar_type()), odds}, 2);
  if (is_real.defined()) usage = usage * is_real.unsqueeze(-1);
  return {experts(tokens, choices, gates), usage.sum(at::IntArrayRef{0, 1}).view({1, 2, -1})};
}

at::Tensor load_balancing_loss(const at::Tensor& usage, const MixtureConfig& config) {
  const at::Tensor totals = usage.sum(0);
  const at::Tensor counts = totals[0].detach();
  const at::Tensor tokens = counts.sum() / config.chosen;
  return (counts * totals[1]).sum() * config.experts / tokens.square();
}

}  // namespace transformer
