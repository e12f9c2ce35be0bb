#include "lockstep/fsdp/gradients.h"

#include <ATen/ops/zeros.h>

#include <limits>

#include "lockstep/fsdp/shard_io.h"
#include "lockstep/kernels/kernels.h"

namespace lockstep::internal {
namespace {

// As in torch::nn::utils::clip_grad_norm_.
constexpr double kClipEpsilon = 1e-6;

}  // namespace

std::vector<Ledger::Share> Gradients::settle() {
  const int flats = context_.layout.flat_count();
  std::vector<double> counts = ledger_.counts();
  const std::size_t ledger_size = counts.size();
  for (int flat = 0; flat < flats; ++flat) counts.push_back(reducer_.has_unreduced(flat) ? 1 : 0);
  counts = context_.runtime.channel().sum(counts, "the end of a gradient's accumulation");
  for (int flat = flats - 1; flat >= 0; --flat) {
    if (counts[ledger_size + flat] > 0) reducer_.reduce(flat, Reducer::Reach::kEveryRank);
    reducer_.sum_replicas(flat);
  }
  reducer_.await();

  std::optional<double> divisor = divide_factor_;
  const std::optional<JoinRules>& join = context_.runtime.sequencer().join();
  if (!divisor && join && join->divide_by_initial_world_size) divisor = context_.runtime.size();
  return Ledger::settle(std::span(counts).first(ledger_size), divisor);
}

std::vector<Gradient> Gradients::of(const std::vector<int>& parameters,
                                    const std::vector<Ledger::Share>& shares) const {
  std::vector<Gradient> found;
  for (const int parameter : parameters) {
    if (const std::optional<double> scale = shares[parameter].scale) {
      found.push_back(
          {parameter, reducer_.sum_of(parameter), *scale, reducer_.factor_of(parameter)});
    }
  }
  return found;
}

at::Tensor Gradients::clip(const std::vector<int>& parameters, double max_norm) {
  const std::vector<Gradient> found = of(parameters, settle());
  at::Tensor total = norm(found);
  scale(found, total.add(kClipEpsilon).reciprocal_().mul_(max_norm).clamp_max_(1),
        total.isfinite());
  return total;
}

at::Tensor Gradients::unscale(const std::vector<int>& parameters, const at::Tensor& loss_scale) {
  const std::vector<Gradient> found = of(parameters, settle());
  Uses uses;
  for (const Gradient& gradient : found) uses.reads.push_back(gradient.sum);
  at::Tensor overflows;
  context_.streams.run(Stream::kCompute, "overflow", uses, [&] {
    overflows = kernels::any_non_finite(uses.reads, context_.runtime.device()).to(at::kFloat);
  });
  sum_over_shards("overflow", overflows);
  scale(found, loss_scale.reciprocal(), overflows.eq(0));
  return overflows.gt(0);
}

at::Tensor Gradients::whole(int parameter) {
  const std::vector<Gradient> found = of({parameter}, settle());
  if (found.empty()) return {};
  const Parameter& owner = context_.layout.parameters[parameter];
  const at::Tensor values = assemble(context_, context_.layout.flats[owner.flat],
                                     reducer_.flat_sum(owner.flat), owner.range);
  values.mul_(found[0].scale);
  if (found[0].factor.defined()) values.mul_(found[0].factor);
  return owner.shaped(values);
}

void Gradients::clear(const std::vector<int>& parameters) {
  reducer_.clear(parameters);
  ledger_.clear(parameters);
}

at::Tensor Gradients::norm(std::span<const Gradient> gradients) {
  const c10::Device device = context_.runtime.device();
  const at::Tensor squares = at::zeros({}, at::dtype(at::kDouble).device(device));
  // One pass for each run of gradients that share a factor, which is usually all of them.
  for (auto next = gradients.begin(); next != gradients.end();) {
    const at::Tensor factor = next->factor;
    std::vector<kernels::ScaledTensor> run;
    Uses uses;
    for (; next != gradients.end() && next->factor.is_same(factor); ++next) {
      run.push_back({next->sum, next->scale});
      uses.reads.push_back(next->sum);
    }
    context_.streams.run(Stream::kCompute, "norm", uses, [&] {
      const at::Tensor part = kernels::squared_norm(run, device);
      squares.add_(factor.defined() ? part.mul(factor.square()) : part);
    });
  }
  sum_over_shards("norm", squares);
  return squares.sqrt();
}

// Replicas hold the same sums, so they need not be asked.
void Gradients::sum_over_shards(const char* label, const at::Tensor& values) {
  context_.runtime.communicate(label, values,
                               [&group = context_.shard_group, values](Stream stream) {
                                 group.all_reduce(stream, values.view(-1), ReduceOp::kSum);
                               });
}

void Gradients::scale(std::span<const Gradient> gradients, const at::Tensor& factor,
                      const at::Tensor& valid) {
  std::vector<int> parameters;
  for (const Gradient& gradient : gradients) parameters.push_back(gradient.parameter);
  reducer_.scale(parameters, factor.where(valid, std::numeric_limits<double>::quiet_NaN()));
}

}  // namespace lockstep::internal
