#include "lockstep/fsdp/optim/optimizer.h"

#include <torch/optim/adamw.h>

#include "lockstep/fsdp/model_access.h"
#include "lockstep/fsdp/optim/mixed_rule.h"
#include "lockstep/fsdp/optim/owner_rule.h"
#include "lockstep/fsdp/optim/sharded_optimizer.h"
#include "lockstep/fsdp/optim/slice_rules.h"
#include "lockstep/fsdp/optim/stock_state.h"

namespace lockstep {
namespace {

[[noreturn]] void refuse_archive() {
  throw Error(
      "a sharded optimizer cannot be saved to or loaded from a libtorch archive, since each rank "
      "holds only a part of its state. Use lockstep::Checkpointer");
}

std::unique_ptr<internal::UpdateRule> rule_for(internal::ModelState& model,
                                               const internal::WrappedType& type,
                                               std::optional<UpdateScope> chosen) {
  const UpdateScope scope = chosen.value_or(
      internal::is_stock(*type.type) ? UpdateScope::kElementwise : UpdateScope::kWholeModel);
  if (scope == UpdateScope::kElementwise) return internal::make_slice_rule(model, type);
  return internal::make_owner_rule(model, type, /*per_tensor=*/scope == UpdateScope::kPerTensor);
}

}  // namespace

Optimizer::Optimizer(const ShardedModel& model, const ParamGroups& groups,
                     std::unique_ptr<torch::optim::OptimizerOptions> defaults,
                     const internal::OptionsType& options_type, const RuleBuilder& build,
                     CallSite site)
    : torch::optim::Optimizer(ParamGroups(), std::move(defaults)) {
  const std::shared_ptr<internal::Engine>& engine = internal::ModelAccess::engine(model);
  impl_ = std::make_unique<internal::ShardedOptimizer>(engine, build(engine->state()), *defaults_,
                                                       options_type, param_groups_);
  impl_->start(groups, site);
}

Optimizer::Optimizer(const ShardedModel& model, const ParamGroups& groups,
                     std::unique_ptr<torch::optim::OptimizerOptions> defaults,
                     const internal::WrappedType& type, std::optional<UpdateScope> scope,
                     CallSite site)
    : Optimizer(
          model, groups, std::move(defaults), type.options,
          [&](internal::ModelState& state) { return rule_for(state, type, scope); }, site) {}

Optimizer::Optimizer(const ShardedModel& model, const ParamGroups& groups, CallSite site)
    : Optimizer(model, groups, std::make_unique<torch::optim::AdamWOptions>(),
                internal::OptionsType::of<torch::optim::AdamWOptions>(), internal::make_mixed_rule,
                site) {}

Optimizer::Optimizer(Optimizer&& other) noexcept
    : torch::optim::Optimizer(static_cast<torch::optim::Optimizer&&>(other)),
      impl_(std::move(other.impl_)) {
  if (impl_) impl_->rebind(param_groups_);
}

Optimizer::~Optimizer() = default;

void Optimizer::step(CallSite site) { impl_->step(/*had_closure=*/false, site); }

at::Tensor Optimizer::step(LossClosure closure) {
  at::Tensor loss;
  if (closure) {
    const c10::AutoGradMode with_grad(true);
    loss = closure();
  }
  impl_->step(static_cast<bool>(closure), internal::kUnknownSite);
  return loss;
}

void Optimizer::add_param_group(const torch::optim::OptimizerParamGroup& group, CallSite site) {
  impl_->add_group(group, site);
}

void Optimizer::zero_grad(CallSite site) { impl_->zero_grad(site); }

void Optimizer::set_schedule(Schedule schedule) { impl_->set_schedule(std::move(schedule)); }

std::int64_t Optimizer::step_count() const { return impl_->step_count(); }

double Optimizer::next_lr(std::size_t group) const {
  if (group >= param_groups_.size()) throw Error(c10::str("the optimizer has no group ", group));
  return param_groups_[group].options().get_lr() * impl_->schedule_factor();
}

void Optimizer::save(torch::serialize::OutputArchive& /*archive*/) const { refuse_archive(); }

void Optimizer::load(torch::serialize::InputArchive& /*archive*/) { refuse_archive(); }

}  // namespace lockstep
