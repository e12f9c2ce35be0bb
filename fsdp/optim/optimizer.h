#pragma once

#include <torch/optim/optimizer.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "lockstep/collectives/call_site.h"
#include "lockstep/fsdp/optim/schedule.h"
#include "lockstep/fsdp/sharded_model.h"

namespace lockstep {

namespace internal {
class Offloader;
class ShardedOptimizer;
class UpdateRule;
}  // namespace internal

/// Steps this rank's shards of a model. Parameter groups name the module's own parameters, as for
/// any libtorch optimizer, and cannot be added later. Their options may change between steps:
/// active ranks must agree on them, and joined ranks adopt them. The inherited state() stays empty.
/// Inside a Join, keep it until finish() has returned.
class Optimizer : public torch::optim::Optimizer {
 public:
  using ParamGroups = std::vector<torch::optim::OptimizerParamGroup>;

  /// Collective, over all ranks: none may have joined. Runs a torch::optim optimizer on the shards:
  /// `wrap<torch::optim::SGD>(model, options)`. It must treat each element on its own, as SGD,
  /// Adam, RMSprop and Adagrad do. Of an options type that is not libtorch's, joined ranks adopt
  /// only the learning rate.
  template <typename TorchOptimizer, typename Options>
  static Optimizer wrap(const ShardedModel& model, const ParamGroups& groups,
                        const Options& defaults, CallSite site = CallSite::current()) {
    const auto build = [&defaults](const ParamGroups& shards) {
      return std::make_unique<TorchOptimizer>(shards, defaults);
    };
    return Optimizer(model, groups, std::make_unique<Options>(defaults), build, site);
  }
  /// Collective, likewise. The same, for all of the model's parameters.
  template <typename TorchOptimizer, typename Options>
  static Optimizer wrap(const ShardedModel& model, const Options& options,
                        CallSite site = CallSite::current()) {
    return wrap<TorchOptimizer>(model, ParamGroups{model.parameters()}, options, site);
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

  using RuleBuilder = std::function<std::unique_ptr<internal::UpdateRule>(const ParamGroups&,
                                                                          internal::Offloader&)>;
  Optimizer(const ShardedModel& model, const ParamGroups& groups,
            std::unique_ptr<torch::optim::OptimizerOptions> defaults, const RuleBuilder& build,
            CallSite site);

  using TorchBuilder = std::function<std::unique_ptr<torch::optim::Optimizer>(const ParamGroups&)>;
  Optimizer(const ShardedModel& model, const ParamGroups& groups,
            std::unique_ptr<torch::optim::OptimizerOptions> defaults, const TorchBuilder& build,
            CallSite site);

  std::unique_ptr<internal::ShardedOptimizer> impl_;
};

}  // namespace lockstep
