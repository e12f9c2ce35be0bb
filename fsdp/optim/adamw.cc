#include "lockstep/fsdp/optim/adamw.h"

#include <cmath>
#include <memory>
#include <utility>

#include "lockstep/fsdp/optim/update_rule.h"
#include "lockstep/kernels/kernels.h"
#include "lockstep/offload/memory.h"

namespace lockstep {
namespace internal {
namespace {

const torch::optim::AdamWOptions& as_adamw(const torch::optim::OptimizerOptions& options) {
  const auto* adamw = dynamic_cast<const torch::optim::AdamWOptions*>(&options);
  if (adamw == nullptr) throw Error("the groups of lockstep::AdamW need AdamWOptions");
  return *adamw;
}

kernels::AdamWSettings settings_of(const torch::optim::AdamWOptions& options) {
  const auto [beta1, beta2] = options.betas();
  const auto require = [](bool valid, const char* name, double value) {
    if (!valid || !std::isfinite(value))
      throw Error(c10::str("AdamW cannot use ", name, " ", value));
  };
  require(options.lr() >= 0, "a learning rate of", options.lr());
  require(options.eps() >= 0, "an eps of", options.eps());
  require(options.weight_decay() >= 0, "a weight decay of", options.weight_decay());
  require(beta1 >= 0 && beta1 < 1, "a beta1 of", beta1);
  require(beta2 >= 0 && beta2 < 1, "a beta2 of", beta2);
  return {options.lr(), beta1, beta2, options.eps(), options.weight_decay()};
}

// State is made on first use, so frozen and unused parameters have none.
void ensure_zeros(at::Tensor& state, std::int64_t numel, at::ScalarType dtype, c10::Device device) {
  if (!state.defined()) state = allocate(numel, dtype, device).zero_();
}

class AdamWRule final : public UpdateRule {
 public:
  explicit AdamWRule(const Optimizer::ParamGroups& shards) {
    for (const torch::optim::OptimizerParamGroup& group : shards) {
      settings_of(as_adamw(group.options()));
      auto& slices = groups_.emplace_back(group.params().size());
      for (std::size_t i = 0; i < slices.size(); ++i) slices[i].param = group.params()[i];
    }
  }

  void update(std::span<const Group> groups) override {
    for (std::size_t i = 0; i < groups.size(); ++i) {
      const torch::optim::AdamWOptions& options = as_adamw(*groups[i].options);
      std::vector<kernels::AdamWSlice> slices;
      at::Tensor factor;
      for (const Gradient& gradient : groups[i].gradients) {
        if (!gradient.factor.is_same(factor)) {
          kernels::adamw(std::exchange(slices, {}), settings_of(options), factor);
          factor = gradient.factor;
        }
        kernels::AdamWSlice& state = groups_[i][gradient.index];
        const auto ensure_like_param = [&param = state.param](at::Tensor& moment) {
          ensure_zeros(moment, param.numel(), param.scalar_type(), param.device());
        };
        ensure_like_param(state.exp_avg);
        ensure_like_param(state.exp_avg_sq);
        if (options.amsgrad()) ensure_like_param(state.max_exp_avg_sq);
        ensure_zeros(state.step, 1, at::kLong, state.param.device());
        kernels::AdamWSlice& slice = slices.emplace_back(state);
        slice.grad = gradient.sum;
        slice.grad_scale = gradient.scale;
        if (!options.amsgrad()) slice.max_exp_avg_sq.reset();
      }
      kernels::adamw(slices, settings_of(options), factor);
    }
  }

  State state(std::size_t group, std::size_t index) override {
    const kernels::AdamWSlice& slice = groups_[group][index];
    if (!slice.step.defined()) return {};
    State state{slice.step.item<std::int64_t>(),
                {{"exp_avg", slice.exp_avg}, {"exp_avg_sq", slice.exp_avg_sq}}};
    if (slice.max_exp_avg_sq.defined()) state.moments["max_exp_avg_sq"] = slice.max_exp_avg_sq;
    return state;
  }

  void set_state(std::size_t group, std::size_t index, State state) override {
    kernels::AdamWSlice& slice = groups_[group][index];
    slice.exp_avg = state.moments["exp_avg"];
    slice.exp_avg_sq = state.moments["exp_avg_sq"];
    slice.max_exp_avg_sq = state.moments["max_exp_avg_sq"];
    slice.step.reset();
    if (state.step) slice.step = allocate(1, at::kLong, slice.param.device()).fill_(*state.step);
  }

 private:
  std::vector<std::vector<kernels::AdamWSlice>> groups_;
};

std::unique_ptr<UpdateRule> make_adamw_rule(const Optimizer::ParamGroups& shards) {
  return std::make_unique<AdamWRule>(shards);
}

}  // namespace
}  // namespace internal

AdamW::AdamW(const ShardedModel& model, const torch::optim::AdamWOptions& options, CallSite site)
    : AdamW(model, ParamGroups{model.parameters()}, options, site) {}

AdamW::AdamW(const ShardedModel& model, const ParamGroups& groups,
             const torch::optim::AdamWOptions& defaults, CallSite site)
    : Optimizer(model, groups, std::make_unique<torch::optim::AdamWOptions>(defaults),
                RuleBuilder(internal::make_adamw_rule), site) {}

}  // namespace lockstep
