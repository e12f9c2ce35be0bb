#include "lockstep/fsdp/gradients/gradients.h"

#include <ATen/ops/zeros.h>

#include <limits>

#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <algorithm>
#include <cmath>
#include <numeric>
#include "lockstep/fsdp/transfer/assemble.h"

namespace lockstep::internal {
namespace {

// As in torch::nn::utils::clip_grad_norm_.
constexpr double kClipEpsilon = 1e-6;

// A norm before its root is taken. For the maximum, there is none.
at::Tensor powered(const at::Tensor& norm, double norm_type) {
  return std::isinf(norm_type) ? norm : norm.pow(norm_type);
}

at::Tensor powered_norm(std::span<const kernels::ScaledTensor> parts, c10::Device device,
                        double norm_type, ReduceOp op) {
  if (norm_type == 2) return kernels::squared_norm(parts, device);
  const at::Tensor total = at::zeros({}, at::dtype(at::kDouble).device(device));
  for (const auto& [values, scale] : parts) {
    if (values.numel() == 0) continue;
    const at::Tensor norm =
        at::linalg_vector_norm(values, norm_type, std::nullopt, false, at::kDouble);
    combine(total, powered(norm.mul(scale), norm_type), op);
  }
  return total;
}

}  // namespace

std::vector<double> Gradients::counts() const {
  std::vector<double> counts = ledger_.counts();
  for (int flat = 0; flat < context_.layout.flat_count(); ++flat)
    counts.push_back(staging_.has_unreduced(flat) ? 1 : 0);
  if (!context_.settings.leads_team()) std::ranges::fill(counts, 0);
  return counts;
}

Tally Gradients::tally() const { return Tally(counts()); }

std::vector<Ledger::Share> Gradients::complete(const Attendance& attendance) {
  if (!attendance.active.contains(context_.runtime.rank())) ledger_.forget_unattributed();
  const int flats = context_.layout.flat_count();
  const std::vector<double> own = counts();
  const std::vector<double> totals =
      attendance.is_tally_complete
          ? attendance.tally.values(own.size())
          : context_.runtime.channel().sum(own, "the end of a gradient's accumulation");
  const std::size_t ledger_size = totals.size() - flats;
  for (int flat = flats - 1; flat >= 0; --flat) {
    if (totals[ledger_size + flat] > 0) reducer_.reduce(flat, Reducer::Reach::kEveryRank);
    if (!context_.is_summed_apart(flat)) reducer_.sum_replicas(flat);
  }
  reducer_.await();

  std::optional<double> divisor = divide_factor_;
  if (divisor) *divisor *= context_.settings.context.size();
  const std::optional<JoinRules>& join = context_.runtime.sequencer().join();
  if (!divisor && join && join->divide_by_initial_world_size)
    divisor = context_.settings.team_count();
  std::vector<Ledger::Share> shares = ledger_.shares(std::span(totals).first(ledger_size), divisor);
  for (int flat = 0; flat < flats; ++flat) {
    if (sums_.covers(flat) == Sums::Covers::kThisReplica) average_the_rest(flat, shares);
  }
  return shares;
}

void Gradients::average_the_rest(int flat, const std::vector<Ledger::Share>& shares) {
  std::vector<int> rest = context_.layout.flats[flat].parameters;
  std::erase_if(rest, [&](int i) { return context_.keeps_replicas_apart[i] || !shares[i].scale; });
  const std::vector<Slab> sums = sums_.take_to_average(rest);
  if (sums.empty()) return;
  const std::vector<std::int64_t> sizes =
      c10::fmap(sums, [](const Slab& sum) { return sum.numel(); });
  const at::Tensor all = at::empty({std::reduce(sizes.begin(), sizes.end())},
                                   at::dtype(sums[0].dtype()).device(context_.runtime.device()));
  const std::vector<at::Tensor> parts = all.split_with_sizes(sizes);
  Transport& replicas = context_.replica_group;
  context_.streams.run(
      Stream::kCompute, "average",
      {.writes = c10::fmap(sums, [](const Slab& sum) { return sum.use(); })}, [&] {
        for (std::size_t i = 0; i < sums.size(); ++i)
          context_.offloader->load(Stream::kCompute, parts[i], sums[i]);
        context_.runtime.communicate("average", all, [&replicas, all](Stream stream) {
          replicas.all_reduce(stream, all, ReduceOp::kSum);
        });
        for (std::size_t i = 0; i < sums.size(); ++i)
          context_.offloader->store(Stream::kCompute, sums[i], parts[i], 1.0 / replicas.size());
      });
  context_.count_replica_traffic(static_cast<std::int64_t>(all.nbytes()));
}

std::vector<Gradient> Gradients::of(const std::vector<int>& parameters,
                                    const std::vector<Ledger::Share>& shares) const {
  std::vector<Gradient> found;
  for (const int parameter : parameters) {
    if (const std::optional<double> scale = shares[parameter].scale) {
      const bool is_own =
          sums_.covers(context_.layout.parameters[parameter].flat) == Sums::Covers::kThisReplica;
      found.push_back(
          sums_.gradient(parameter, *scale * (is_own ? context_.replica_group.size() : 1)));
      found.back().is_replicas_own = is_own && context_.keeps_replicas_apart[parameter];
    }
  }
  return found;
}

std::vector<Gradient> Gradients::of_all_replicas(const Attendance& attendance,
                                                 const std::vector<int>& parameters) {
  const std::vector<Ledger::Share> shares = complete(attendance);
  for (const int parameter : parameters)
    reducer_.sum_replicas(context_.layout.parameters[parameter].flat);
  reducer_.await();
  return of(parameters, shares);
}

at::Tensor Gradients::clip(const Attendance& attendance, const std::vector<int>& parameters,
                           double max_norm, double norm_type) {
  const std::vector<Gradient> found = of(parameters, complete(attendance));
  at::Tensor length = norm(found, norm_type);
  scale(found, length.add(kClipEpsilon).reciprocal_().mul_(max_norm).clamp_max_(1),
        length.isfinite());
  return length;
}

void Gradients::clamp(const Attendance& attendance, const std::vector<int>& parameters,
                      double limit) {
  Offloader& offloader = *context_.offloader;
  for (const Gradient& gradient : of_all_replicas(attendance, parameters)) {
    context_.streams.run(Stream::kCompute, "clamp", {.writes = {gradient.sum.use()}}, [&] {
      const at::Tensor most =
          at::full({}, limit / gradient.scale, at::dtype(at::kDouble).device(offloader.home()));
      // The factor may be zero, like the limit.
      if (gradient.factor.defined()) most.div_(gradient.factor.to(offloader.home())).nan_to_num_(0);
      const at::Tensor bound = most.to(gradient.sum.dtype());
      offloader.sweep(gradient.sum, Access::kUpdate,
                      [&](const at::Tensor& part) { part.clamp_(bound.neg(), bound); });
    });
  }
}

at::Tensor Gradients::unscale(const Attendance& attendance, const std::vector<int>& parameters,
                              const at::Tensor& loss_scale) {
  const std::vector<Gradient> found = of(parameters, complete(attendance));
  const at::Tensor overflows = total(
      "overflow", found,
      [](auto parts, c10::Device device) {
        std::vector<at::Tensor> values;
        for (const kernels::ScaledTensor& part : parts) values.push_back(part.values);
        return kernels::any_non_finite(values, device).to(at::kDouble);
      },
      ReduceOp::kSum);
  combine_over_copy("overflow", overflows, ReduceOp::kSum);
  scale(found, loss_scale.reciprocal(), overflows.eq(0));
  return overflows.gt(0);
}

at::Tensor Gradients::whole(const Attendance& attendance, int parameter) {
  const std::vector<Gradient> found = of_all_replicas(attendance, {parameter});
  if (found.empty()) return {};
  at::Tensor values = assemble(context_, parameter, found[0].sum);
  values.mul_(found[0].scale);
  if (found[0].factor.defined()) values.mul_(found[0].factor);
  return values;
}

void Gradients::replace(const Attendance& attendance, int parameter, const at::Tensor& values) {
  const Gradient gradient = of_all_replicas(attendance, {parameter}).at(0);
  const Layout& layout = context_.layout;
  const Parameter& shapes = layout.parameters[parameter];
  const Transfer transfer{
      .sources = {{attendance.active.list().front(), {{}, {0, shapes.whole_size()}}}},
      .wanted_by = [&](int rank) { return layout.part_of(parameter, rank); },
      .dtype = gradient.sum.dtype(),
      .give = [&] { return shapes.elements_of(values); }};
  const at::Tensor mine = redistribute(context_.runtime, context_.runtime.transport(), transfer);
  sums_.forget_factor(parameter);
  if (mine.numel() == 0) return;
  context_.streams.run(
      Stream::kCompute, "replace gradient", {.reads = {mine}, .writes = {gradient.sum.use()}},
      [&] { context_.offloader->store(Stream::kCompute, gradient.sum, mine, 1 / gradient.scale); });
}

void Gradients::clear(const std::vector<int>& parameters) {
  staging_.clear(parameters);
  sums_.clear(parameters, [this] { reducer_.await(); });
  ledger_.clear(parameters);
  if (const std::vector<double> flags = ledger_.gradient_flags(); !flags.empty()) {
    ledger_.withdraw_from_unreached(context_.runtime.channel().sum(flags, "clearing gradients"));
  }
}

at::Tensor Gradients::norm(std::span<const Gradient> gradients, double norm_type) {
  const ReduceOp op = std::isinf(norm_type) ? ReduceOp::kMax : ReduceOp::kSum;
  const at::Tensor all = at::zeros({}, at::dtype(at::kDouble).device(context_.runtime.device()));
  const auto measure = [&](auto parts, c10::Device device) {
    return powered_norm(parts, device, norm_type, op);
  };
  for_each_factor(gradients, [&](std::span<const Gradient> run) {
    const at::Tensor part = total("norm", run, measure, op);
    combine(all, run[0].factor.defined() ? part.mul(powered(run[0].factor, norm_type)) : part, op);
  });
  // NCCL's maximum would drop a NaN.
  if (op == ReduceOp::kMax) all.nan_to_num_(/*nan=*/norm_type, /*posinf=*/norm_type);
  combine_over_copy("norm", all, op);
  return powered(all, std::isinf(norm_type) ? norm_type : 1 / norm_type);
}

at::Tensor Gradients::total(const char* label, std::span<const Gradient> gradients, Measure measure,
                            ReduceOp op) {
  Offloader& offloader = *context_.offloader;
  std::vector<Job> jobs;
  std::vector<double> scales;
  Uses uses;
  for (const Gradient& gradient : gradients) {
    // Teammates have the same gradient for what is not cut, and stages for what is tied.
    if (!context_.settings.leads_team() &&
        !context_.layout.parameters[gradient.parameter].is_boxed())
      continue;
    if (context_.layout.unit_of(gradient.parameter).stages.front() != context_.settings.stage())
      continue;
    scales.push_back(gradient.scale);
    jobs.push_back({{gradient.sum, Access::kRead}});
    uses.reads.push_back(gradient.sum.use());
  }
  const at::Tensor sum = at::zeros({}, at::dtype(at::kDouble).device(offloader.home()));
  context_.streams.run(Stream::kCompute, label, uses, [&] {
    offloader.sweep(jobs, [&](std::span<const Chunk> chunks) {
      std::vector<kernels::ScaledTensor> parts;
      for (const Chunk& chunk : chunks) parts.push_back({chunk.tensors[0], scales[chunk.job]});
      combine(sum, measure(parts, offloader.home()), op);
    });
  });
  return sum.to(context_.runtime.device());
}

void Gradients::combine_over_copy(const char* label, const at::Tensor& values, ReduceOp op) {
  const auto combine_over = [&](Transport& group) {
    context_.runtime.communicate(label, values, [&group, values, op](Stream stream) {
      group.all_reduce(stream, values.view(-1), op);
    });
  };
  combine_over(context_.copy_group);
  // Replicas usually hold the same sums. If not, the mean of their powers bounds that of their
  // mean.
  if (std::ranges::none_of(all_indices(context_.layout.flat_count()),
                           [&](int flat) { return context_.is_summed_apart(flat); }))
    return;
  combine_over(context_.replica_group);
  context_.count_replica_traffic(values.element_size());
  if (op == ReduceOp::kSum) values.div_(context_.replica_group.size());
}

void Gradients::scale(std::span<const Gradient> gradients, const at::Tensor& factor,
                      const at::Tensor& valid) {
  sums_.multiply(gradients, factor.where(valid, std::numeric_limits<double>::quiet_NaN()));
}

}  // namespace lockstep::internal
