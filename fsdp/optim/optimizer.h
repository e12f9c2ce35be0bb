#pragma once

#include <torch/optim/optimizer.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include <optional>
#include "lockstep/collectives/call_site.h"
#include "lockstep/fsdp/optim/rule_options.h"
#include "lockstep/fsdp/optim/schedule.h"
#include "lockstep/fsdp/optim/wrapped_type.h"
#include "lockstep/fsdp/sharded_model.h"

namespace lockstep {

namespace internal {
struct ModelState;
class ShardedOptimizer;
class UpdateRule;
}  // namespace internal

/// What the update of one element depends on, and so what a wrapped optimizer must see at once.
enum class UpdateScope : std::uint8_t {
  /// Anything, as when it clips by a global norm. Rank 0 keeps all parameters whole, with their
  /// gradients and state, and steps them for everyone. This is always right.
  kWholeModel,
  /// Its own tensor, as in LAMB. Each parameter has an optimizer of its own, on a rank that keeps
  /// it
  /// whole, so the ranks share the work and the memory.
  kPerTensor,
  /// Itself and the options: not its tensor's shape, nor random numbers. Each rank steps its own
  /// slice of each parameter, which has one dimension. Nothing moves.
  kElementwise,
};

/// Steps a sharded model. Parameter groups name the module's own parameters, as for any libtorch
/// optimizer. Their options may change between steps: active ranks must agree on them, and joined
/// ranks adopt them. The inherited state() stays empty. Inside a Join, keep it until finish() has
/// returned.
class Optimizer : public torch::optim::Optimizer {
 public:
  using ParamGroups = std::vector<torch::optim::OptimizerParamGroup>;

  /// Collective, over all ranks: none may have joined. The type of each group's options is its
  /// rule:
  /// MuonOptions, OneBitAdamOptions, or those of libtorch's AdamW, SGD, Adam, RMSprop or Adagrad. A
  /// group with none takes AdamW's defaults. All share one step and one schedule.
  Optimizer(const ShardedModel& model, const ParamGroups& groups,
            CallSite site = CallSite::current());

  /// Collective, over all ranks: none may have joined. Runs any torch::optim optimizer that can be
  /// built from groups and options: `wrap<torch::optim::SGD>(model, options)`. By default, the
  /// scope is kElementwise for libtorch's own types and kWholeModel for all others. Throws if a
  /// rank has no room for what it would keep.
  ///
  /// A checkpoint has what the type's `save` writes. Options of your own type reach joined ranks
  /// and checkpoints through their `serialize`.
  template <typename TorchOptimizer, typename Options>
  static Optimizer wrap(const ShardedModel& model, const ParamGroups& groups,
                        const Options& defaults, std::optional<UpdateScope> scope = std::nullopt,
                        CallSite site = CallSite::current()) {
    return Optimizer(model, groups, std::make_unique<Options>(defaults),
                     internal::WrappedType::of<TorchOptimizer>(defaults), scope, site);
  }
  /// Collective, likewise. The same, for all of the model's parameters.
  template <typename TorchOptimizer, typename Options>
  static Optimizer wrap(const ShardedModel& model, const Options& options,
                        std::optional<UpdateScope> scope = std::nullopt,
                        CallSite site = CallSite::current()) {
    return wrap<TorchOptimizer>(model, ParamGroups{model.parameters()}, options, scope, site);
  }

  Optimizer(Optimizer&& other) noexcept;
  Optimizer& operator=(Optimizer&&) = delete;
  Optimizer(const Optimizer&) = delete;
  Optimizer& operator=(const Optimizer&) = delete;
  ~Optimizer() override;

  /// Collective. Finishes reducing the gradients, updates the parameters that got one on any rank,
  /// and discards their gradients.
  void step(CallSite site = CallSite::current());
  /// Collective. Calls `closure` first, if there is one, and returns its result.
  at::Tensor step(LossClosure closure) override;

  /// Collective. Adds parameters that the optimizer does not have yet, such as newly unfrozen ones.
  /// To resume, add the same groups before loading.
  void add_param_group(const torch::optim::OptimizerParamGroup& group,
                       CallSite site = CallSite::current());

  /// Collective. Discards the gradients of this optimizer's parameters.
  void zero_grad(CallSite site = CallSite::current());
  void zero_grad(bool /*set_to_none*/, CallSite site = CallSite::current()) { zero_grad(site); }

  /// From now on, each step multiplies every group's learning rate by `schedule(step_count())`.
  /// Unlike a stock scheduler, this stays right on a rank that joined for some steps. Set it on
  /// every rank.
  void set_schedule(Schedule schedule);

  /// The steps taken so far, those served while joined included. Steps of total weight zero do not
  /// count.
  std::int64_t step_count() const;
  /// The learning rate that the next step will use for a group.
  double next_lr(std::size_t group = 0) const;

  /// These throw: the state is sharded, and a libtorch archive holds whole tensors. Use a
  /// Checkpointer.
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;

 private:
  friend class AdamW;
  friend class Checkpointer;
  friend class GradScaler;

  using RuleBuilder = std::function<std::unique_ptr<internal::UpdateRule>(internal::ModelState&)>;
  Optimizer(const ShardedModel& model, const ParamGroups& groups,
            std::unique_ptr<torch::optim::OptimizerOptions> defaults,
            const internal::OptionsType& options_type, const RuleBuilder& build, CallSite site);
  Optimizer(const ShardedModel& model, const ParamGroups& groups,
            std::unique_ptr<torch::optim::OptimizerOptions> defaults,
            const internal::WrappedType& type, std::optional<UpdateScope> scope, CallSite site);

  std::unique_ptr<internal::ShardedOptimizer> impl_;
};

}  // namespace lockstep
