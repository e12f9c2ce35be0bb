#include <ATen/ExpandUtils.h>
#include <ATen/core/Reduction.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/stack.h>
#include <algorithm>
#include <cmath>
#include <memory>
#include <vector>

#include "lockstep/fsdp/cuts/rules/own_classes.h"
#include "lockstep/fsdp/cuts/rules/rules.h"
#include "lockstep/fsdp/cuts/rules/scores.h"
#include "lockstep/fsdp/recomputation/segment.h"

namespace lockstep::internal {
namespace {

// The product's result, and its copy in float.
constexpr std::int64_t kBytesPerLogit = 6;

at::Tensor widened(const at::Tensor& tensor) {
  return tensor.to(c10::promoteTypes(tensor.scalar_type(), at::kFloat));
}

// As in libtorch, the mean of no targets is NaN, and its gradients are zero.
at::Tensor mean_of(const at::Tensor& sum, const at::Tensor& counts) {
  const at::Tensor count = counts.sum();
  return sum.div(count.clamp_min(1)).masked_fill(count.eq(0), std::nan(""));
}

// For a loss whose classes are cut.
struct Targets {
  Targets(const CutCall& call, const at::Tensor& target, const Cut& cut, std::int64_t classes)
      : whole(make_whole(target)),
        is_ignored(whole.eq(call.find("ignore_index")->toInt())),
        own(whole.masked_fill(is_ignored, 0), cut, classes, *call.axis),
        reduction(call.find("reduction")->toInt()) {}

  at::Tensor reduce(const at::Tensor& losses) const {
    at::Tensor kept = losses.masked_fill(is_ignored, 0);
    if (reduction == at::Reduction::None) return kept;
    return reduction == at::Reduction::Sum ? kept.sum()
                                           : mean_of(kept.sum(), is_ignored.logical_not());
  }

  at::Tensor whole;
  at::Tensor is_ignored;
  OwnClasses own;
  std::int64_t reduction;
};

at::Tensor picked_from(const at::Tensor& scores, const at::Tensor& indices,
                       const at::Tensor& is_elsewhere) {
  return scores.gather(1, indices.unsqueeze(1)).squeeze(1).masked_fill(is_elsewhere, 0);
}

// All that teammates need of this rank's logits: for each row their log-sum-exp, and the target's
// or 0.
at::Tensor summary_of(const at::Tensor& logits, const at::Tensor& indices,
                      const at::Tensor& is_elsewhere) {
  const at::Tensor wide = widened(logits);
  return at::stack({wide.logsumexp(1), picked_from(wide, indices, is_elsewhere)});
}

at::Tensor cross_entropies(const at::Tensor& summary, const AxisRef& axis) {
  const at::Tensor all =
      make_whole(wrap(summary.unsqueeze(0), axis, Cut{0, 1, axis->members()}, axis->members()));
  return all.select(1, 0).logsumexp(0).sub(all.select(1, 1).sum(0));
}

// The first argument is cut along some dimension of the targets.
bool run_by_rows(const CutCall& call, std::size_t target_place, const Cut& cut,
                 std::int64_t dimension) {
  const at::Tensor input = call.tensor(0);
  const at::Tensor target = call.tensor(target_place);
  if (target.size(dimension) != input.size(cut.dimension)) return false;
  const std::int64_t ignored = call.find("ignore_index")->toInt();
  const std::int64_t reduction = call.find("reduction")->toInt();
  call.arguments()[0] = call.arguments()[target_place] = c10::IValue();
  call.share_from(0);
  call.arguments()[0] = part_of(input);
  call.arguments()[target_place] = part_under(target, call.axis, cut.along(dimension));
  if (reduction == at::Reduction::None) {
    call.run_and_wrap(cut.along(dimension), target.size(dimension));
    return true;
  }
  // A sum overflows half precision long before a mean does.
  const bool is_narrow =
      at::isReducedFloatingType(input.scalar_type()) && call.find("max_logit_bytes") == nullptr;
  *call.find("reduction") = std::int64_t{is_narrow ? at::Reduction::None : at::Reduction::Sum};
  call.run();
  const at::Tensor own = call.results()[0].toTensor();
  const at::Tensor sum = summed(widened(own).sum(), call.axis, /*is_spare=*/false);
  call.results()[0] = (reduction == at::Reduction::Sum ? sum : mean_of(sum, target.ne(ignored)))
                          .to(own.scalar_type());
  return true;
}

}  // namespace

bool run_classification_loss(const CutCall& call) {
  const at::Tensor scores = call.tensor(0);
  const at::Tensor target = call.tensor(1);
  const std::optional<Cut> cut = call.cut_of(scores);
  const c10::IValue* smoothing = call.find("label_smoothing");
  if (!cut || scores.dim() < 2 || target.is_floating_point() || call.tensor(2).defined() ||
      target.dim() != scores.dim() - 1)
    return false;
  if (cut->dimension != 1)
    return run_by_rows(call, 1, *cut, std::max<std::int64_t>(cut->dimension - 1, 0));
  if (cut->groups > 1) return false;
  const Targets targets(call, target, *cut, scores.size(1));
  const at::Tensor part = for_log_sum_exp(make_whole(part_of(scores)));
  const auto own_target = [&] {
    return picked_from(part, targets.own.indices, targets.own.is_elsewhere);
  };
  at::Tensor losses =
      smoothing != nullptr
          ? cross_entropies(summary_of(part, targets.own.indices, targets.own.is_elsewhere),
                            call.axis)
          : summed(own_target().neg(), call.axis, /*is_spare=*/true);
  if (smoothing != nullptr && smoothing->toDouble() != 0) {
    const at::Tensor over_mean = own_target().sub(part.sum(1).div(scores.size(1)));
    losses = losses.add(summed(over_mean, call.axis, /*is_spare=*/true), smoothing->toDouble());
  }
  call.answer(targets.reduce(losses).to(dtype_under_autocast(scores)));
  return true;
}

bool run_fused_loss(const CutCall& call) {
  enum Argument : std::uint8_t { kInput, kWeight, kBias, kTarget };
  const at::Tensor input = call.tensor(kInput);
  const at::Tensor weight = call.tensor(kWeight);
  const std::optional<Cut> cut = call.cut_of(weight);
  if (!cut) {
    const std::optional<Cut> rows = call.cut_of(input);
    return rows && rows->dimension < input.dim() - 1 &&
           run_by_rows(call, kTarget, *rows, rows->dimension);
  }
  if (cut->dimension != 0 || cut->groups > 1 || input.numel() == 0) return false;
  const Targets targets(call, call.tensor(kTarget), *cut, weight.size(0));
  Segment::Tensors operands{shared(input, call.axis).reshape({-1, input.size(-1)}),
                            part_of(weight)};
  if (call.tensor(kBias).defined())
    operands.push_back(part_under(call.tensor(kBias), call.axis, *cut));
  // No rank can finish a row alone, so backward makes each chunk's logits again.
  const std::int64_t rows = std::max<std::int64_t>(
      1, call.find("max_logit_bytes")->toInt() / (kBytesPerLogit * operands[1].size(0)));
  std::vector<at::Tensor> summaries;
  std::int64_t begin = 0;
  for (const at::Tensor& chunk : operands[0].split(rows)) {
    const auto summarise =
        [indices = targets.own.indices.flatten().slice(0, begin, begin + rows),
         is_elsewhere = targets.own.is_elsewhere.flatten().slice(0, begin, begin + rows),
         cap = call.find("soft_cap")->toDouble()](const Segment::Tensors& in) -> Segment::Tensors {
      const at::Tensor logits =
          widened(at::linear(in[0], in[1], in.size() > 2 ? in[2] : at::Tensor()));
      return {
          summary_of(cap > 0 ? logits.div(cap).tanh().mul(cap) : logits, indices, is_elsewhere)};
    };
    operands[0] = chunk;
    summaries.push_back(
        (c10::GradMode::is_enabled()
             ? std::make_shared<Segment>(summarise, std::vector<std::string>())->run_first(operands)
             : summarise(operands))[0]);
    begin += rows;
  }
  call.answer(targets.reduce(
      cross_entropies(at::cat(summaries, 1), call.axis).view(call.tensor(kTarget).sizes())));
  return true;
}

bool run_elementwise_loss(const CutCall& call) {
  c10::IValue& argument = *call.find("reduction");
  const std::int64_t reduction = std::exchange(argument, std::int64_t{at::Reduction::None}).toInt();
  if (!run_elementwise(call)) {
    argument = reduction;
    return false;
  }
  c10::IValue& losses = call.results()[0];
  if (reduction != at::Reduction::None)
    losses = reduction == at::Reduction::Sum ? losses.toTensor().sum() : losses.toTensor().mean();
  return true;
}

}  // namespace lockstep::internal
