#include "lockstep/fsdp/gradients.h"

#include <ATen/ops/zeros.h>

#include <limits>

#include "lockstep/fsdp/shard_io.h"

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
  return ledger_.settle(std::span(counts).first(ledger_size), divisor);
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
  at::Tensor length = norm(found);
  scale(found, length.add(kClipEpsilon).reciprocal_().mul_(max_norm).clamp_max_(1),
        length.isfinite());
  return length;
}

at::Tensor Gradients::unscale(const std::vector<int>& parameters, const at::Tensor& loss_scale) {
  const std::vector<Gradient> found = of(parameters, settle());
  const at::Tensor overflows = total("overflow", found, [](auto parts, c10::Device device) {
    std::vector<at::Tensor> values;
    for (const kernels::ScaledTensor& part : parts) values.push_back(part.values);
    return kernels::any_non_finite(values, device).to(at::kDouble);
  });
  sum_over_shards("overflow", overflows);
  scale(found, loss_scale.reciprocal(), overflows.eq(0));
  return overflows.gt(0);
}

at::Tensor Gradients::whole(int parameter) {
  const std::vector<Gradient> found = of({parameter}, settle());
  if (found.empty()) return {};
  const Parameter& owner = context_.layout.parameters[parameter];
  const Flat& flat = context_.layout.flats[owner.flat];
  const at::Tensor values =
      assemble(context_, flat, reducer_.flat_sum(owner.flat), flat.owned, owner.range);
  values.mul_(found[0].scale);
  if (found[0].factor.defined()) values.mul_(found[0].factor);
  return owner.shaped(values);
}

void Gradients::clear(const std::vector<int>& parameters) {
  reducer_.clear(parameters);
  ledger_.clear(parameters);
  if (const std::vector<double> flags = ledger_.gradient_flags(); !flags.empty()) {
    ledger_.withdraw_from_unreached(context_.runtime.channel().sum(flags, "clearing gradients"));
  }
}

at::Tensor Gradients::norm(std::span<const Gradient> gradients) {
  const c10::Device device = context_.runtime.device();
  const at::Tensor squares = at::zeros({}, at::dtype(at::kDouble).device(device));
  // One pass for each run of gradients that share a factor, which is usually all of them.
  for (auto next = gradients.begin(); next != gradients.end();) {
    const at::Tensor factor = next->factor;
    const auto first = next;
    while (next != gradients.end() && next->factor.is_same(factor)) ++next;
    const at::Tensor part = total("norm", {first, next}, kernels::squared_norm);
    squares.add_(factor.defined() ? part.mul(factor.square()) : part);
  }
  sum_over_shards("norm", squares);
  return squares.sqrt();
}

at::Tensor Gradients::total(const char* label, std::span<const Gradient> gradients,
                            Measure measure) {
  Offloader& offloader = *context_.offloader;
  std::vector<Job> jobs;
  Uses uses;
  for (const Gradient& gradient : gradients) {
    jobs.push_back({{gradient.sum, Access::kRead}});
    uses.reads.push_back(gradient.sum.use());
  }
  const at::Tensor sum = at::zeros({}, at::dtype(at::kDouble).device(offloader.home()));
  context_.streams.run(Stream::kCompute, label, uses, [&] {
    offloader.sweep(jobs, [&](std::span<const Chunk> chunks) {
      std::vector<kernels::ScaledTensor> parts;
      for (const Chunk& chunk : chunks)
        parts.push_back({chunk.tensors[0], gradients[chunk.job].scale});
      sum.add_(measure(parts, offloader.home()));
    });
  });
  return sum.to(context_.runtime.device());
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
