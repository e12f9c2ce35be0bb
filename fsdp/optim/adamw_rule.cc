#include "lockstep/fsdp/optim/adamw_rule.h"

#include <torch/optim/adamw.h>
#include <algorithm>
#include <array>
#include <cmath>
#include <memory>
#include <utility>

#include <map>
#include "lockstep/fsdp/engine/model_state.h"
#include "lockstep/fsdp/optim/update_rule.h"
#include "lockstep/kernels/kernels.h"
#include "lockstep/offload/memory.h"

namespace lockstep::internal {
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

class AdamWRule final : public UpdateRule {
 public:
  explicit AdamWRule(Offloader& offloader) : offloader_(offloader) {}

  std::string describe() const override { return "fused"; }
  void check_options(const torch::optim::OptimizerOptions& options) const override {
    settings_of(as_adamw(options));
  }
  void add_groups(std::span<const NewGroup> /*groups*/) override {}
  bool rounds() const override { return true; }

  void update(const Step& step) override {
    for (const Group& group : step.groups) {
      for_each_factor<Target>(group.targets, [&](std::span<const Target> run) {
        update_run(run, as_adamw(*group.options));
      });
    }
  }

  int moment_count(std::size_t /*group*/, const torch::optim::OptimizerOptions& options) override {
    return as_adamw(options).amsgrad() ? 3 : 2;
  }

  State state(int parameter) override {
    const Kept& kept = kept_[parameter];
    if (!kept.step.defined()) return {};
    return {kept.step.item<std::int64_t>(), kept.moments};
  }

  void set_state(int parameter, State state) override {
    kept_[parameter] = {state.step ? new_count(*state.step) : at::Tensor(),
                        std::move(state.moments)};
  }

 private:
  // It is made on first use, so frozen and unused parameters have none. The count is a tensor, as
  // the device decides whether a step counts.
  struct Kept {
    at::Tensor step;
    std::map<std::string, Slab> moments;
  };

  at::Tensor new_count(std::int64_t value) const {
    return allocate(1, at::kLong, offloader_.home()).fill_(value);
  }

  void update_run(std::span<const Target> targets, const torch::optim::AdamWOptions& options) {
    constexpr std::array kMoments{"exp_avg", "exp_avg_sq", "max_exp_avg_sq"};
    std::vector<Job> jobs;
    for (const Target& target : targets) {
      Kept& kept = kept_[target.parameter];
      if (!kept.step.defined()) kept.step = new_count(0);
      Job& job =
          jobs.emplace_back(Job{{target.param, Access::kUpdate}, {target.sum, Access::kRead}});
      for (const char* name : std::span(kMoments).first(moment_count(0, options))) {
        Slab& moment = kept.moments[name];
        if (!moment.defined()) {
          moment = offloader_.zeros(offloader_.tiers().state, target.param.numel(),
                                    target.param.dtype());
        }
        job.push_back({moment, Access::kUpdate});
      }
      // It is read too, as a skipped step writes nothing.
      if (target.rounded.defined()) job.push_back({target.rounded, Access::kUpdate});
    }
    const at::Tensor& shared = targets[0].factor;
    const at::Tensor factor = shared.defined() ? shared.to(offloader_.home()) : shared;
    const kernels::AdamWSettings settings = settings_of(options);
    offloader_.sweep(jobs, [&](std::span<const Chunk> chunks) {
      std::vector<kernels::AdamWSlice> slices;
      for (const auto& [job, begin, is_last, tensors] : chunks) {
        const at::Tensor& step = kept_[targets[job].parameter].step;
        slices.push_back(
            {.param = tensors[0],
             .grad = tensors[1],
             .exp_avg = tensors[2],
             .exp_avg_sq = tensors[3],
             .max_exp_avg_sq = options.amsgrad() ? tensors[4] : at::Tensor(),
             .low_precision = targets[job].rounded.defined() ? tensors.back() : at::Tensor(),
             .step = is_last ? step : step.clone(),
             .grad_scale = targets[job].scale});
      }
      kernels::adamw(slices, settings, factor);
    });
  }

  Offloader& offloader_;
  std::map<int, Kept> kept_;  // By parameter.
};

}  // namespace

std::unique_ptr<UpdateRule> make_adamw_rule(ModelState& model) {
  return std::make_unique<AdamWRule>(*model.context.offloader);
}

}  // namespace lockstep::internal
