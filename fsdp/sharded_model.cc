#include "lockstep/fsdp/sharded_model.h"

#include <cmath>
#include <set>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "lockstep/fsdp/engine.h"
#include "lockstep/fsdp/model_access.h"
#include "lockstep/fsdp/module_tree.h"
#include "lockstep/fsdp/raw_access.h"

namespace lockstep {

using internal::Runtime;

UnshardScope::UnshardScope(std::unique_ptr<internal::RawAccess> access)
    : access_(std::move(access)) {}
UnshardScope::UnshardScope(UnshardScope&& other) noexcept = default;
UnshardScope& UnshardScope::operator=(UnshardScope&& other) noexcept = default;
UnshardScope::~UnshardScope() = default;

ShardedModel::ShardedModel(World world, std::shared_ptr<internal::Engine> engine)
    : world_(std::move(world)), engine_(std::move(engine)) {}

void ShardedModel::backward(const at::Tensor& loss, double weight) const {
  if (!std::isfinite(weight) || weight < 0) {
    throw Error(absl::StrCat("backward needs a finite weight of 0 or more, not ", weight));
  }
  if (!loss.defined() || loss.numel() != 1) throw Error("backward needs a loss of one element");
  // A rank with no items may well have a constant for its loss.
  if (!loss.requires_grad() && weight > 0) {
    throw Error("the loss does not require grad. Was it computed under torch::NoGradGuard?");
  }
  Runtime& runtime = engine_->runtime();
  {
    const Runtime::Lock lock = runtime.enter();
    runtime.sequencer().catch_up();
    engine_->ledger().note_weighted_backward(weight);
    runtime.weighted_backward() = {engine_->context().id, weight};
  }
  // Autograd's threads take the lock, so it is not held meanwhile.
  const absl::Cleanup reset = [&] {
    const Runtime::Lock lock(runtime);
    runtime.weighted_backward().reset();
  };
  if (loss.requires_grad()) loss.backward();
}

void ShardedModel::set_requires_gradient_sync(bool sync) const {
  const Runtime::Lock lock(engine_->runtime());
  engine_->tracker().set_requires_sync(sync);
}

void ShardedModel::sync_gradients(CallSite site) const {
  const Runtime::Lock lock = engine_->runtime().enter();
  engine_->sync_gradients(site);
}

at::Tensor ShardedModel::clip_grad_norm_(double max_norm, CallSite site) const {
  return clip_grad_norm_(parameters(), max_norm, site);
}

at::Tensor ShardedModel::clip_grad_norm_(const std::vector<at::Tensor>& parameters, double max_norm,
                                         CallSite site) const {
  if (std::isnan(max_norm) || max_norm < 0) {
    throw Error(absl::StrCat("clip_grad_norm_ needs a limit of 0 or more, not ", max_norm));
  }
  if (parameters.empty()) throw Error("clip_grad_norm_ was given no parameters");
  std::set<int> indices;  // A tied parameter counts once.
  for (const at::Tensor& parameter : parameters) {
    indices.insert(engine_->layout().index_of(parameter, "clip_grad_norm_"));
  }
  const Runtime::Lock lock = engine_->runtime().enter();
  return engine_->clip_grad_norm({indices.begin(), indices.end()}, max_norm, site);
}

void ShardedModel::zero_grad(CallSite site) const {
  const Runtime::Lock lock = engine_->runtime().enter();
  engine_->zero_grad(internal::all_indices(engine_->layout().parameter_count()), site);
}

UnshardScope ShardedModel::unshard() const { return unshard(parameters()); }

// A member, so that the caller shows that the model is alive.
// NOLINTNEXTLINE(readability-convert-member-functions-to-static)
UnshardScope ShardedModel::unshard(const std::vector<at::Tensor>& parameters) const {
  return UnshardScope(std::make_unique<internal::RawAccess>(parameters));
}

std::vector<at::Tensor> ShardedModel::parameters() const {
  std::vector<at::Tensor> tensors;
  for (const auto& parameter : engine_->layout().parameters) tensors.push_back(parameter.tensor);
  return tensors;
}

ShardStats ShardedModel::stats() const {
  const Runtime::Lock lock(engine_->runtime());
  return engine_->stats();
}

ShardedModel fully_shard(torch::nn::Module& module, const World& world, const ShardOptions& options,
                         CallSite site) {
  if (options.min_unit_elements().value_or(1) < 1) {
    throw Error("ShardOptions::min_unit_elements must be at least 1");
  }
  if (options.gather_budget_bytes().value_or(0) < 0) {
    throw Error("ShardOptions::gather_budget_bytes cannot be negative");
  }
  const internal::UnitPlan plan =
      internal::plan_units(internal::module_tree(module, options), options.min_unit_elements());
  return internal::ModelAccess::make(world, internal::Engine::create(world, plan, options, site));
}

}  // namespace lockstep
