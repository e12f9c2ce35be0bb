#include <ATen/ops/zeros.h>

#include <cmath>
#include <utility>

#include "lockstep/collectives/error.h"
#include "lockstep/fsdp/optim/stock_state.h"
#include "lockstep/fsdp/optim/update_rule.h"
#include "lockstep/kernels/kernels.h"

namespace lockstep::internal {
namespace {

namespace optim = torch::optim;

// Calls `visit` with each target and what to multiply its sum by, leaving out those that are to be
// skipped. A stock optimizer cannot skip on the device, so after clipping the host must look.
template <typename Visit>
void for_each_finite(std::span<const UpdateRule::Target> targets, const Visit& visit) {
  for_each_factor(targets, [&](std::span<const UpdateRule::Target> run) {
    const double factor = run[0].factor.defined() ? run[0].factor.item<double>() : 1;
    if (!std::isfinite(factor)) return;
    for (const UpdateRule::Target& target : run) visit(target, target.scale * factor);
  });
}

// The optimizer holds the shards and its own state, and steps once.
class InPlaceRule final : public UpdateRule {
 public:
  InPlaceRule(std::unique_ptr<optim::Optimizer> optimizer, Offloader& offloader)
      : optimizer_(std::move(optimizer)), offloader_(offloader) {}

  void update(std::span<const Group> groups) override {
    std::vector<Job> jobs;
    std::vector<double> job_scales;
    for (std::size_t i = 0; i < groups.size(); ++i) {
      optimizer_->param_groups()[i].set_options(groups[i].options->clone());
      for_each_finite(groups[i].targets, [&](const Target& target, double scale) {
        jobs.push_back({{target.sum, Access::kUpdate}});
        job_scales.push_back(scale);
        view(i, target.index).mutable_grad() = target.sum.memory();
      });
    }
    offloader_.sweep(jobs, [&](std::span<const Chunk> chunks) {
      for (const Chunk& chunk : chunks)
        kernels::cast(chunk.tensors[0], chunk.tensors[0], job_scales[chunk.job]);
    });
    optimizer_->step();
    optimizer_->zero_grad();
  }

  // Nothing is reserved for it.
  int moment_count(std::size_t /*group*/, const optim::OptimizerOptions& /*options*/) override {
    return 0;
  }

  State state(std::size_t group, std::size_t index) override {
    const StockState stock = get_state(*optimizer_, view(group, index));
    State state{stock.step};
    for (const auto& [name, moment] : stock.moments) {
      state.moments[name] = {moment, offloader_.tiers().state};
    }
    return state;
  }

  void set_state(std::size_t group, std::size_t index, State state) override {
    StockState stock{state.step};
    for (const auto& [name, moment] : state.moments) stock.moments[name] = moment.memory();
    put_state(*optimizer_, view(group, index), std::move(stock));
  }

 private:
  const at::Tensor& view(std::size_t group, std::size_t index) const {
    return optimizer_->param_groups()[group].params()[index];
  }

  std::unique_ptr<optim::Optimizer> optimizer_;
  Offloader& offloader_;
};

// The state is kept in slabs. For each chunk, a stand-in takes on its values and state, and the
// optimizer steps that alone.
class ChunkedRule final : public UpdateRule {
 public:
  ChunkedRule(std::unique_ptr<optim::Optimizer> optimizer, Offloader& offloader)
      : optimizer_(std::move(optimizer)), offloader_(offloader) {
    for (const optim::OptimizerParamGroup& group : optimizer_->param_groups()) {
      states_.emplace_back(group.params().size());
    }
    optimizer_->state().clear();
  }

  void update(std::span<const Group> groups) override {
    for (std::size_t i = 0; i < groups.size(); ++i) {
      const StockState wanted = trial_step(i, *groups[i].options);
      std::vector<Job> jobs;
      std::vector<Task> tasks;
      for_each_finite(groups[i].targets, [&](const Target& target, double scale) {
        State& state = states_[i][target.index];
        const Task& task = tasks.emplace_back(Task{&state, scale, state.moments.empty()});
        Job& job =
            jobs.emplace_back(Job{{target.param, Access::kUpdate}, {target.sum, Access::kRead}});
        for (const auto& [name, moment] : wanted.moments) {
          Slab& slab = state.moments[name];
          if (!slab.defined()) {
            slab = offloader_.zeros(offloader_.tiers().state, target.param.numel(),
                                    target.param.dtype());
          }
          job.push_back({slab, task.is_first ? Access::kWrite : Access::kUpdate});
        }
      });
      offloader_.sweep(jobs, [&](std::span<const Chunk> chunks) {
        for (const Chunk& chunk : chunks) step_chunk(i, tasks[chunk.job], wanted, chunk);
      });
    }
  }

  int moment_count(std::size_t group, const optim::OptimizerOptions& options) override {
    return static_cast<int>(trial_step(group, options).moments.size());
  }
  State state(std::size_t group, std::size_t index) override { return states_[group][index]; }
  void set_state(std::size_t group, std::size_t index, State state) override {
    states_[group][index] = std::move(state);
  }

 private:
  struct Task {
    State* state;
    double scale;
    bool is_first;
  };

  // Sets the options, and shows which moments they need.
  StockState trial_step(std::size_t group, const optim::OptimizerOptions& options) {
    optimizer_->param_groups()[group].set_options(options.clone());
    if (states_[group].empty()) return {};
    const auto zero = [this] { return at::zeros({1}, offloader_.home()); };
    return step(group, zero(), zero(), {});
  }

  // The chunk has the parameter, its sum, and the moments that `wanted` names.
  void step_chunk(std::size_t group, const Task& task, const StockState& wanted,
                  const Chunk& chunk) {
    StockState own{task.state->step};
    auto next = chunk.tensors.begin() + 2;
    for (const auto& [name, moment] : wanted.moments) own.moments[name] = *next++;
    kernels::cast(chunk.tensors[1], chunk.tensors[1], task.scale);
    const StockState after =
        step(group, chunk.tensors[0], chunk.tensors[1], task.is_first ? StockState() : own);
    for (const auto& [name, moment] : own.moments) moment.copy_(after.moments.at(name));
    if (chunk.is_last) task.state->step = after.step;
  }

  StockState step(std::size_t group, const at::Tensor& values, const at::Tensor& gradient,
                  StockState state) {
    at::Tensor& stand_in = optimizer_->param_groups()[group].params()[0];
    const at::Tensor idle = std::exchange(stand_in, values.tensor_data());
    stand_in.mutable_grad() = gradient;
    put_state(*optimizer_, stand_in, std::move(state));
    optimizer_->step();
    StockState after = get_state(*optimizer_, stand_in);
    optimizer_->state().clear();
    stand_in = idle;
    return after;
  }

  std::unique_ptr<optim::Optimizer> optimizer_;
  Offloader& offloader_;
  std::vector<std::vector<State>> states_;
};

}  // namespace

std::unique_ptr<UpdateRule> make_torch_rule(std::unique_ptr<optim::Optimizer> optimizer,
                                            Offloader& offloader) {
  if (offloader.works_in_place())
    return std::make_unique<InPlaceRule>(std::move(optimizer), offloader);
  if (!is_stock(*optimizer)) {
    throw Error(
        "this offload policy steps a part of the model at a time, which only SGD, Adam, AdamW, "
        "RMSprop and Adagrad are known to allow. Use one of those, or a plain CPUOffloadPolicy");
  }
  return std::make_unique<ChunkedRule>(std::move(optimizer), offloader);
}

}  // namespace lockstep::internal
