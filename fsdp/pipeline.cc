#include "lockstep/fsdp/pipeline.h"

#include <ATen/ops/zeros.h>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "lockstep/fsdp/model_access.h"
#include "lockstep/fsdp/options_access.h"
#include "lockstep/fsdp/stages/stage_run.h"

namespace lockstep {
namespace {

using internal::ModelAccess;
using Tensors = PipelinePlan::Tensors;

const internal::PagedModel& paged(const ShardedModel& model) {
  return ModelAccess::engine(model)->paged();
}

PipelinePlan::Layer loss_of(const ShardedModel& model) {
  return [&run = internal::OptionsAccess::loss(*paged(model).settings.layers).run](
             const Tensors& tensors, const MicroBatch& micro_batch) {
    const at::Tensor loss = run(tensors, micro_batch).front();
    if (!loss.defined() || loss.numel() != 1)
      throw Error("a PipelinePlan's loss must have one element");
    return Tensors{whole(loss)};
  };
}

at::Tensor total(const ShardedModel& model, const std::vector<Tensors>& losses) {
  const at::Tensor sum = at::zeros({}, at::dtype(at::kDouble).device(model.world().device()));
  for (const Tensors& loss : losses) sum.add_(loss.front().reshape({}));
  return sum;
}

at::Tensor train(const ShardedModel& model, const std::vector<MicroBatch>& micro_batches,
                 const std::function<at::Tensor(const at::Tensor&)>& scale, CallSite site) {
  if (!c10::GradMode::is_enabled())
    throw Error("Pipeline::step needs grad mode; without gradients, use evaluate");
  for (const MicroBatch& each : micro_batches) {
    if (!std::isfinite(each.weight) || each.weight < 0)
      throw Error(
          absl::StrCat("a MicroBatch needs a finite weight of 0 or more, not ", each.weight));
  }
  const auto backward = [&](const at::Tensor& root, std::optional<double> weight) {
    model.backward(weight ? scale(root) : root, weight.value_or(0));
  };
  return total(model,
               internal::run_stage(*ModelAccess::engine(model), {.name = "step",
                                                                 .micro_batches = micro_batches,
                                                                 .finish = loss_of(model),
                                                                 .backward = backward,
                                                                 .site = site}));
}

}  // namespace

Pipeline::Pipeline(ShardedModel model) : model_(std::move(model)) {
  if (!paged(model_).settings.layers)
    throw Error("a Pipeline needs a model that was sharded with ShardOptions::pipeline");
}

at::Tensor Pipeline::step(const std::vector<MicroBatch>& micro_batches, CallSite site) const {
  return train(model_, micro_batches, std::identity(), site);
}

at::Tensor Pipeline::step(const std::vector<MicroBatch>& micro_batches, const GradScaler& scaler,
                          CallSite site) const {
  return train(
      model_, micro_batches, [&](const at::Tensor& loss) { return scaler.scale(loss); }, site);
}

at::Tensor Pipeline::evaluate(const std::vector<MicroBatch>& micro_batches, CallSite site) const {
  const c10::AutoGradMode no_grad(false);
  return total(model_,
               internal::run_stage(*ModelAccess::engine(model_), {.name = "evaluate",
                                                                  .micro_batches = micro_batches,
                                                                  .finish = loss_of(model_),
                                                                  .site = site}));
}

std::vector<PipelinePlan::Tensors> Pipeline::forward(const std::vector<MicroBatch>& micro_batches,
                                                     const PipelinePlan::Layer& finish,
                                                     CallSite site) const {
  const c10::AutoGradMode no_grad(false);
  return internal::run_stage(
      *ModelAccess::engine(model_),
      {.name = "forward", .micro_batches = micro_batches, .finish = finish, .site = site});
}

const std::vector<int>& Pipeline::leg_sizes() const { return paged(model_).settings.leg_sizes; }

}  // namespace lockstep
