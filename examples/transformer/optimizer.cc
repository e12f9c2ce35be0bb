#include "lockstep/examples/transformer/optimizer.h"

#include <torch/optim/sgd.h>

#include <vector>

#include "absl/strings/str_format.h"
#include "lockstep/fsdp/optim/adamw.h"
#include "lockstep/fsdp/optim/schedule.h"

namespace transformer {
namespace {

constexpr double kBeta1 = 0.9;

template <typename TorchOptions>
lockstep::Optimizer::ParamGroups decay_matrices_only(const lockstep::ShardedModel& model,
                                                     TorchOptions options, double weight_decay) {
  std::vector<at::Tensor> matrices;
  std::vector<at::Tensor> vectors;
  for (const at::Tensor& parameter : model.parameters()) {
    if (parameter.requires_grad()) (parameter.dim() >= 2 ? matrices : vectors).push_back(parameter);
  }
  lockstep::Optimizer::ParamGroups groups;
  groups.emplace_back(matrices, std::make_unique<TorchOptions>(options.weight_decay(weight_decay)));
  if (!vectors.empty()) {
    groups.emplace_back(vectors, std::make_unique<TorchOptions>(options.weight_decay(0)));
  }
  return groups;
}

}  // namespace

lockstep::Schedule make_schedule(const OptimizerOptions& options,
                                 std::optional<std::int64_t> total_steps) {
  if (options.schedule == ScheduleKind::kConstant) {
    return lockstep::warmup_schedule(options.warmup_steps);
  }
  const double final_factor = options.lr > 0 ? options.min_lr / options.lr : 0;
  return lockstep::cosine_schedule(options.warmup_steps, total_steps.value(), final_factor);
}

std::unique_ptr<lockstep::Optimizer> make_optimizer(const lockstep::ShardedModel& model,
                                                    const OptimizerOptions& options) {
  if (options.kind == OptimizerKind::kAdamW) {
    const auto adamw = torch::optim::AdamWOptions(options.lr).betas({kBeta1, options.beta2});
    return std::make_unique<lockstep::AdamW>(
        model, decay_matrices_only(model, adamw, options.weight_decay), adamw);
  }
  const torch::optim::SGDOptions sgd(options.lr);
  return std::make_unique<lockstep::Optimizer>(lockstep::Optimizer::wrap<torch::optim::SGD>(
      model, decay_matrices_only(model, sgd, options.weight_decay), sgd));
}

void reconcile(lockstep::Optimizer& optimizer, TrainOptions& options) {
  const auto settle = [&](const char* flag, double& wanted, double& stored) {
    if (!options.given.contains(flag)) wanted = stored;
    stored = wanted;
    options.flags[flag] = absl::StrFormat("%.17g", wanted);
  };
  OptimizerOptions& wanted = options.optimizer;
  for (torch::optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    const auto settle_rate_and_decay = [&](auto& stored) {
      settle("lr", wanted.lr, stored.lr());
      if (group.params().front().dim() >= 2)
        settle("weight_decay", wanted.weight_decay, stored.weight_decay());
    };
    if (auto* adamw = dynamic_cast<torch::optim::AdamWOptions*>(&group.options())) {
      settle_rate_and_decay(*adamw);
      settle("beta2", wanted.beta2, std::get<1>(adamw->betas()));
    } else {
      settle_rate_and_decay(dynamic_cast<torch::optim::SGDOptions&>(group.options()));
    }
  }
}

}  // namespace transformer
