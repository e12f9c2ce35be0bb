#include "lockstep/examples/transformer/optimizer.h"

#include <torch/optim/sgd.h>

#include <torch/optim/adamw.h>
#include <set>
#include <vector>

#include "absl/strings/str_format.h"
#include "lockstep/fsdp/optim/schedule.h"

namespace transformer {
namespace {

constexpr double kBeta1 = 0.9;

using Groups = lockstep::Optimizer::ParamGroups;

// Of the parameters that are trained, and in no group yet. Only matrices decay.
template <typename Options>
void add_the_rest(const LanguageModel& model, Options options, double weight_decay,
                  Groups& groups) {
  std::set<const c10::TensorImpl*> taken;
  for (const auto& group : groups) {
    for (const at::Tensor& parameter : group.params())
      taken.insert(parameter.unsafeGetTensorImpl());
  }
  for (const bool decays : {true, false}) {
    std::vector<at::Tensor> members = model.sharded().parameters();
    std::erase_if(members, [&](const at::Tensor& each) {
      return !each.requires_grad() || (each.dim() >= 2) != decays ||
             taken.contains(each.unsafeGetTensorImpl());
    });
    if (!members.empty())
      groups.emplace_back(
          members, std::make_unique<Options>(options.weight_decay(decays ? weight_decay : 0)));
  }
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

std::unique_ptr<lockstep::Optimizer> make_optimizer(const LanguageModel& model,
                                                    const OptimizerOptions& options) {
  const std::tuple betas(kBeta1, options.beta2);
  Groups groups;
  if (const std::vector<at::Tensor> matrices = model.block_matrices();
      options.kind == OptimizerKind::kMuon && !matrices.empty()) {
    groups.emplace_back(matrices, std::make_unique<lockstep::MuonOptions>(
                                      lockstep::MuonOptions(options.lr)
                                          .weight_decay(options.weight_decay)
                                          .adjust_lr_fn(lockstep::MuonScaling::kMatchRmsAdamW)));
  }
  if (options.kind == OptimizerKind::kSgd) {
    add_the_rest(model, torch::optim::SGDOptions(options.lr), options.weight_decay, groups);
  } else if (options.kind == OptimizerKind::kOneBitAdam) {
    add_the_rest(model,
                 lockstep::OneBitAdamOptions(options.lr, options.onebit_after.value()).betas(betas),
                 options.weight_decay, groups);
  } else {
    add_the_rest(model, torch::optim::AdamWOptions(options.lr).betas(betas), options.weight_decay,
                 groups);
  }
  return std::make_unique<lockstep::Optimizer>(model.sharded(), groups);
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
