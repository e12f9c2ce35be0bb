#include "lockstep/fsdp/optim/optimizer.h"

#include "lockstep/fsdp/model_access.h"
#include "lockstep/fsdp/optim/sharded_optimizer.h"

namespace lockstep {
namespace {

[[noreturn]] void refuse_archive() {
  throw Error(
      "a sharded optimizer cannot be saved to or loaded from a libtorch archive, since each rank "
      "holds only a part of its state. Use lockstep::Checkpointer");
}

}  // namespace

Optimizer::Optimizer(const ShardedModel& model, const ParamGroups& groups,
                     std::unique_ptr<torch::optim::OptimizerOptions> defaults,
                     const RuleBuilder& build, CallSite site)
    : torch::optim::Optimizer(ParamGroups(), std::move(defaults)) {
  // Not add_param_group, whose treatment of a group's own options differs between versions.
  for (const torch::optim::OptimizerParamGroup& group : groups) {
    param_groups_.emplace_back(group.params(),
                               (group.has_options() ? group.options() : *defaults_).clone());
  }
  impl_ = std::make_unique<internal::ShardedOptimizer>(internal::ModelAccess::engine(model),
                                                       param_groups_, build, site);
}

Optimizer::Optimizer(const ShardedModel& model, const ParamGroups& groups,
                     std::unique_ptr<torch::optim::OptimizerOptions> defaults,
                     const TorchBuilder& build, CallSite site)
    : Optimizer(model, groups, std::move(defaults),
                RuleBuilder([&](const ParamGroups& shards, internal::Offloader& offloader) {
                  return internal::make_torch_rule(build(shards), offloader);
                }),
                site) {}

Optimizer::Optimizer(Optimizer&& other) noexcept
    : torch::optim::Optimizer(static_cast<torch::optim::Optimizer&&>(other)),
      impl_(std::move(other.impl_)) {
  if (impl_) impl_->rebind(param_groups_);
}

Optimizer::~Optimizer() = default;

void Optimizer::step(CallSite site) { impl_->step(site); }

at::Tensor Optimizer::step(LossClosure closure) {
  at::Tensor loss;
  if (closure) {
    const c10::AutoGradMode with_grad(true);
    loss = closure();
  }
  impl_->step(internal::kUnknownSite);
  return loss;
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
