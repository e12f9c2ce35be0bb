#include "lockstep/fsdp/sharded_model.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <map>
#include <set>
#include <utility>

#include <ATen/WrapDimUtils.h>
#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "lockstep/fsdp/cuts/cut_tensor.h"
#include "lockstep/fsdp/cuts/moves.h"
#include "lockstep/fsdp/deferred/recorder.h"
#include "lockstep/fsdp/dispatch/cut_parameters.h"
#include "lockstep/fsdp/dispatch/raw_access.h"
#include "lockstep/fsdp/engine/engine.h"
#include "lockstep/fsdp/layout/expert_plan.h"
#include "lockstep/fsdp/layout/stage_plan.h"
#include "lockstep/fsdp/libtorch/module_tree.h"
#include "lockstep/fsdp/model_access.h"

namespace lockstep {

namespace {

using internal::Engine;
using internal::Runtime;

void set_prefetch(Engine& engine, internal::Direction direction, const std::string& path,
                  const std::vector<std::string>& next) {
  std::vector<int> units;
  for (const std::string& follower : next) units.push_back(engine.layout().unit_at(follower));
  const Runtime::Lock lock(engine.runtime());
  engine.paged().pager->set_prefetch({direction, engine.layout().unit_at(path)}, std::move(units));
}

// Keeps a model's units from being evicted.
class Keeper {
 public:
  explicit Keeper(std::shared_ptr<Engine> engine) : engine_(std::move(engine)) { add(1); }
  Keeper(const Keeper&) = delete;
  Keeper& operator=(const Keeper&) = delete;
  ~Keeper() {
    const internal::Monitor::Unheard unheard;
    try {
      add(-1);
    } catch (const WorldError&) {  // NOLINT(bugprone-empty-catch)
      // The next call will throw it again.
    }
  }

 private:
  void add(int keepers) {
    const Runtime::Lock lock(engine_->runtime());
    engine_->paged().pager->add_keepers(keepers);
  }

  std::shared_ptr<Engine> engine_;
};

// Each of `sources` with its namesake among `targets`. Throws unless all have one of their shape.
std::vector<std::pair<at::Tensor, at::Tensor>> pair_up(
    const std::vector<internal::NamedTensor>& sources,
    const std::vector<internal::NamedTensor>& targets, const internal::Layout& layout) {
  std::map<std::string, at::Tensor> by_name;
  for (const auto& target : targets) by_name.emplace(target.name, target.tensor);
  std::vector<std::pair<at::Tensor, at::Tensor>> pairs;
  for (const auto& [name, source, look_up] : sources) {
    const at::Tensor& target = by_name[name];
    const std::optional<int> index = layout.find(source);
    const at::IntArrayRef shape =
        index ? at::IntArrayRef(layout.parameters[*index].whole_shape) : source.sizes();
    if (!target.defined() || target.sizes() != shape || internal::is_paged(target)) {
      throw Error(
          c10::str("snapshot_into needs an unsharded module with '", name, "' of shape ", shape));
    }
    pairs.emplace_back(source, target);
  }
  return pairs;
}

// A tied parameter counts once.
std::vector<int> indices_of(const std::vector<at::Tensor>& parameters,
                            const internal::Layout& layout, const char* user) {
  if (parameters.empty()) throw Error(absl::StrCat(user, " was given no parameters"));
  std::set<int> indices;
  for (const at::Tensor& parameter : parameters) indices.insert(layout.index_of(parameter, user));
  return {indices.begin(), indices.end()};
}

template <typename Module>
ShardedModel shard(Module& module, const World& world, const ShardOptions& options, CallSite site) {
  internal::UnitPlan plan = internal::plan_units(internal::module_tree(module, options), options);
  internal::plan_stages(options, options.mesh() ? options.mesh()->size("pipeline") : 1, plan);
  internal::plan_experts(options.expert_parallel(), plan);
  const internal::Settings settings(options, plan, world);
  plan.lora.apply();
  plan.module = internal::watch_module(module);
  for (const at::Tensor& ignored : options.ignored_parameters()) internal::materialize(ignored);
  return internal::ModelAccess::make(world, Engine::create(world, plan, settings, site));
}

}  // namespace

UnshardScope::UnshardScope(std::unique_ptr<internal::RawAccess> access)
    : access_(std::move(access)) {}
UnshardScope::UnshardScope(UnshardScope&& other) noexcept = default;
UnshardScope& UnshardScope::operator=(UnshardScope&& other) noexcept = default;
UnshardScope::~UnshardScope() = default;

void UnshardScope::wait() {
  if (access_) access_->wait();
}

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
    engine_->begin_weighted_backward(weight);
  }
  // Autograd's threads take the lock, so it is not held meanwhile.
  bool has_completed = false;
  const absl::Cleanup end = [&] {
    const Runtime::Lock lock(runtime);
    engine_->end_weighted_backward(weight, has_completed);
  };
  if (loss.requires_grad()) loss.backward();
  has_completed = true;
}

void ShardedModel::set_requires_gradient_sync(bool sync) const {
  const Runtime::Lock lock(engine_->runtime());
  engine_->paged().tracker->set_requires_sync(sync);
}

void ShardedModel::set_requires_all_reduce(bool all_reduce) const {
  using Reach = internal::Reducer::Reach;
  const Runtime::Lock lock(engine_->runtime());
  engine_->paged().tracker->set_reach(all_reduce ? Reach::kEveryRank : Reach::kThisReplica);
}

void ShardedModel::set_reshard_after_backward(bool reshard) const {
  const Runtime::Lock lock(engine_->runtime());
  engine_->paged().pager->set_reshard_after_backward(reshard);
}

void ShardedModel::set_forward_prefetch(const std::string& path,
                                        const std::vector<std::string>& next) const {
  set_prefetch(*engine_, internal::Direction::kForward, path, next);
}

void ShardedModel::set_backward_prefetch(const std::string& path,
                                         const std::vector<std::string>& next) const {
  set_prefetch(*engine_, internal::Direction::kBackward, path, next);
}

void ShardedModel::set_gradient_divide_factor(std::optional<double> factor, CallSite site) const {
  if (factor && (!std::isfinite(*factor) || *factor <= 0)) {
    throw Error(absl::StrCat("a gradient divide factor must be positive, not ", *factor));
  }
  const Runtime::Lock lock = engine_->runtime().enter();
  engine_->set_divide_factor(factor, site);
}

void ShardedModel::sync_gradients(CallSite site) const {
  const Runtime::Lock lock = engine_->runtime().enter();
  engine_->sync_gradients(site);
}

at::Tensor ShardedModel::clip_grad_norm_(double max_norm, CallSite site) const {
  return clip_grad_norm_(parameters(), max_norm, 2, site);
}

at::Tensor ShardedModel::clip_grad_norm_(const std::vector<at::Tensor>& parameters, double max_norm,
                                         CallSite site) const {
  return clip_grad_norm_(parameters, max_norm, 2, site);
}

at::Tensor ShardedModel::clip_grad_norm_(double max_norm, double norm_type, CallSite site) const {
  return clip_grad_norm_(parameters(), max_norm, norm_type, site);
}

at::Tensor ShardedModel::clip_grad_norm_(const std::vector<at::Tensor>& parameters, double max_norm,
                                         double norm_type, CallSite site) const {
  if (!(max_norm >= 0))
    throw Error(absl::StrCat("clip_grad_norm_ needs a limit of 0 or more, not ", max_norm));
  if (!(norm_type > 0))
    throw Error(absl::StrCat("clip_grad_norm_ needs a positive norm_type, not ", norm_type));
  const std::vector<int> indices = indices_of(parameters, engine_->layout(), "clip_grad_norm_");
  const Runtime::Lock lock = engine_->runtime().enter();
  return engine_->clip_grad_norm(indices, max_norm, norm_type, site);
}

void ShardedModel::clip_grad_value_(double limit, CallSite site) const {
  clip_grad_value_(parameters(), limit, site);
}

void ShardedModel::clip_grad_value_(const std::vector<at::Tensor>& parameters, double limit,
                                    CallSite site) const {
  if (!(limit >= 0))
    throw Error(absl::StrCat("clip_grad_value_ needs a limit of 0 or more, not ", limit));
  const std::vector<int> indices = indices_of(parameters, engine_->layout(), "clip_grad_value_");
  const Runtime::Lock lock = engine_->runtime().enter();
  engine_->clip_grad_value(indices, limit, site);
}

void ShardedModel::edit_gradient(const at::Tensor& parameter,
                                 const std::function<void(at::Tensor&)>& edit,
                                 CallSite site) const {
  const int index = engine_->layout().index_of(parameter, "edit_gradient");
  at::Tensor gradient = full_gradient(parameter, site);
  if (!gradient.defined()) return;
  {
    const c10::AutoGradMode no_grad(false);
    edit(gradient);
  }
  const at::IntArrayRef shape = engine_->layout().parameters[index].whole_shape;
  if (!gradient.defined() || gradient.sizes() != shape)
    throw Error(c10::str("edit_gradient must leave a gradient of shape ", shape));
  if (internal::is_paged(gradient)) gradient = gradient.clone();
  const Runtime::Lock lock = engine_->runtime().enter();
  engine_->replace_gradient(index, gradient, site);
}

void ShardedModel::lerp_(const ShardedModel& end, double weight, CallSite site) const {
  if (!std::isfinite(weight))
    throw Error(absl::StrCat("lerp_ needs a finite weight, not ", weight));
  const Runtime::Lock lock = engine_->runtime().enter();
  engine_->lerp(*end.engine_, weight, site);
}

void ShardedModel::zero_grad(CallSite site) const {
  const Runtime::Lock lock = engine_->runtime().enter();
  engine_->zero_grad(internal::all_indices(engine_->layout().parameter_count()), site);
}

UnshardScope ShardedModel::unshard() const { return unshard(parameters()); }

UnshardScope ShardedModel::unshard(const std::vector<at::Tensor>& parameters) const {
  UnshardScope scope = unshard_async(parameters);
  scope.wait();
  return scope;
}

UnshardScope ShardedModel::unshard_async(const std::vector<at::Tensor>& parameters) const {
  engine_->runtime().check();
  return UnshardScope(std::make_unique<internal::RawAccess>(parameters));
}

KeepGatheredScope ShardedModel::keep_gathered() const {
  return KeepGatheredScope(std::make_shared<Keeper>(engine_));
}

void ShardedModel::reshard() const {
  const Runtime::Lock lock(engine_->runtime());
  engine_->paged().pager->reshard();
}

at::Tensor ShardedModel::full_parameter(const at::Tensor& parameter) const {
  const int index = engine_->layout().index_of(parameter, "full_parameter");
  internal::check_thread(engine_->runtime());
  const Runtime::Lock lock(engine_->runtime());
  return engine_->paged().shards->copy(index);
}

at::Tensor ShardedModel::full_gradient(const at::Tensor& parameter, CallSite site) const {
  const int index = engine_->layout().index_of(parameter, "full_gradient");
  const Runtime::Lock lock = engine_->runtime().enter();
  return engine_->full_gradient(index, site);
}

void ShardedModel::snapshot_into(torch::nn::Module& plain) const {
  engine_->state().module.require_same_tensors();
  std::vector<internal::NamedTensor> own;
  const internal::Layout& layout = engine_->layout();
  for (const auto& parameter : layout.parameters) {
    if (!parameter.is_adapter) own.push_back({parameter.name, parameter.tensor});
  }
  std::vector<internal::NamedTensor> targets = internal::parameters_of(plain);
  std::ranges::move(internal::buffers_of(plain), std::back_inserter(targets));
  const auto sharded = pair_up(own, targets, layout);
  internal::check_thread(engine_->runtime());
  const auto local = [&] {
    const Runtime::Lock lock(engine_->runtime());
    return pair_up(engine_->trained_local_tensors(), targets, layout);
  }();
  const c10::AutoGradMode no_grad(false);
  const auto values_of = [&](int index) { return full_parameter(layout.parameters[index].tensor); };
  for (const auto& [source, target] : sharded) {
    at::Tensor values = full_parameter(source);
    if (const auto& adapter = layout.parameters[*layout.find(source)].adapter) {
      const at::Tensor a = values_of(adapter->a);
      values = values.add(adapter->update(a, values_of(adapter->b)));
    }
    target.copy_(values);
  }
  for (const auto& [source, target] : local) target.copy_(source);
}

at::Tensor ShardedModel::cut_tokens(const at::Tensor& whole, std::int64_t dimension) const {
  const internal::AxisRef& axis = engine_->paged().context_axis;
  dimension = at::maybe_wrap_dim(dimension, whole.dim(), /*wrap_scalar=*/false);
  const std::int64_t length = whole.size(dimension);
  if (axis->members() == 1 || length < axis->members()) return whole;
  if (whole.device() != world_.device())
    throw Error(
        c10::str("cut_tokens needs a tensor on ", world_.device(), ", not on ", whole.device()));
  const internal::Cut cut = internal::Cut::of(dimension, 1, length, axis->members());
  return internal::wrap(internal::part_under(whole, axis, cut).clone(at::MemoryFormat::Contiguous),
                        axis, cut, length);
}

at::Tensor whole(const at::Tensor& tensor) {
  return internal::make_whole(internal::stands_for_whole(tensor) ? tensor.clone() : tensor);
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

std::string ShardedModel::summary() const { return engine_->summary(); }

ShardedModel fully_shard(torch::nn::Module& module, const World& world, const ShardOptions& options,
                         CallSite site) {
  return shard(module, world, options, site);
}

ShardedModel fully_shard(torch::jit::Module& module, const World& world,
                         const ShardOptions& options, CallSite site) {
  return shard(module, world, options, site);
}

}  // namespace lockstep
