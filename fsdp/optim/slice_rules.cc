#include "lockstep/fsdp/optim/slice_rules.h"

#include <ATen/ops/zeros.h>
#include <map>
#include <utility>

#include "absl/crc/crc32c.h"
#include "absl/strings/str_cat.h"
#include "lockstep/collectives/consensus.h"
#include "lockstep/collectives/error.h"
#include "lockstep/collectives/network/wire.h"
#include "lockstep/fsdp/optim/stock_state.h"
#include "lockstep/fsdp/optim/wrapped.h"
#include "lockstep/kernels/kernels.h"

namespace lockstep::internal {
namespace {

namespace optim = torch::optim;

// One optimizer on each rank, with the user's groups.
class SliceRule : public UpdateRule {
 public:
  SliceRule(ModelContext& context, WrappedType type) : context_(context), type_(std::move(type)) {}

  std::string describe() const override { return "on slices"; }

 protected:
  void add(const std::vector<WrappedType::Group>& groups) {
    all_or_none(context_.runtime, [&] {
      if (!wrapped_) {
        wrapped_ = std::make_unique<Wrapped>(type_, groups);
        return;
      }
      for (const WrappedType::Group& group : groups) wrapped_->add_group(group);
    });
  }

  ModelContext& context() const { return context_; }
  Offloader& offloader() const { return *context_.offloader; }
  const WrappedType& type() const { return type_; }
  const Wrapped& wrapped() const { return *wrapped_; }

 private:
  ModelContext& context_;
  WrappedType type_;
  std::unique_ptr<Wrapped> wrapped_;
};

// The optimizer holds the shards and its own state, and steps once.
class InPlaceRule final : public SliceRule {
 public:
  using SliceRule::SliceRule;

  void add_groups(std::span<const NewGroup> groups) override {
    std::map<int, at::Tensor> views;
    std::vector<WrappedType::Group> of_views;
    for (const auto& [options, parameters] : groups) {
      std::vector<at::Tensor> members;
      for (const int parameter : parameters) {
        members.push_back(views[parameter] = shard_of(parameter).tensor_data());
        follow_requires_grad(parameter, members.back());
      }
      of_views.emplace_back(std::move(members), options->clone());
    }
    add(of_views);
    views_.merge(views);
  }

  bool changes_all() const override { return !is_stock(*type().type); }

  void update(const Step& step) override {
    std::vector<Job> jobs;
    std::vector<double> job_scales;
    for (std::size_t i = 0; i < step.groups.size(); ++i) {
      wrapped().set_options(i, *step.groups[i].options);
      for_each_finite(step.groups[i].targets, [&](const Target& target, double scale) {
        jobs.push_back({{target.sum, Access::kUpdate}});
        job_scales.push_back(scale);
        views_.at(target.parameter).mutable_grad() = target.sum.memory();
      });
    }
    if (is_skipped(step, jobs.size())) return;
    offloader().sweep(jobs, [&](std::span<const Chunk> chunks) {
      for (const Chunk& chunk : chunks)
        kernels::cast(chunk.tensors[0], chunk.tensors[0], job_scales[chunk.job]);
    });
    for (const auto& [parameter, view] : views_) follow_requires_grad(parameter, view);
    wrapped().step(step.had_closure);
    if (changes_all()) take_back_views();
  }

  void require_savable() const override { internal::require_savable(type()); }

  std::optional<std::vector<Archived>> archived() override {
    if (!saves_itself(type())) return std::nullopt;
    const int rank = context().runtime.rank();
    std::string slices;
    for (const auto& [parameter, view] : views_)
      slices += encode(context().layout.part_of(parameter, rank));
    return std::vector<Archived>{
        {.name = absl::StrCat("slices/", context().copy_group.rank(), "-",
                              absl::Hex(static_cast<std::uint32_t>(absl::ComputeCrc32c(slices)))),
         .optimizer = &wrapped().optimizer(),
         .device = offloader().home(),
         .is_duplicate = context().replica_group.rank() > 0}};
  }

  State state(int parameter) override {
    const StockState stock = get_state(wrapped().optimizer(), views_.at(parameter));
    State state{stock.step};
    for (const auto& [name, moment] : stock.moments)
      state.moments[name] = {moment, offloader().tiers().state};
    return state;
  }

  void set_state(int parameter, State state) override {
    StockState stock{state.step};
    for (const auto& [name, moment] : state.moments) stock.moments[name] = moment.memory();
    put_state(wrapped().optimizer(), views_.at(parameter), std::move(stock));
  }

 private:
  at::Tensor shard_of(int parameter) const { return context().layout.shard_of(parameter).memory(); }

  void follow_requires_grad(int parameter, const at::Tensor& view) const {
    // A rank that has joined does not see a parameter being unfrozen.
    view.set_requires_grad(view.grad().defined() ||
                           context().layout.parameters[parameter].tensor.requires_grad());
  }

  // An optimizer may update with set_data, which points the view elsewhere.
  void take_back_views() const {
    for (const auto& [parameter, view] : views_) {
      const at::Tensor shard = shard_of(parameter);
      if (!view.is_alias_of(shard)) view.set_data(shard.copy_(view));
    }
  }

  std::map<int, at::Tensor> views_;  // By parameter.
};

// The state is kept in slabs. For each chunk, its group's one stand-in takes on its values and
// state, and the optimizer steps that alone.
class ChunkedRule final : public SliceRule {
 public:
  using SliceRule::SliceRule;

  void add_groups(std::span<const NewGroup> groups) override {
    std::vector<WrappedType::Group> of_stand_ins;
    for (const NewGroup& group : groups)
      of_stand_ins.emplace_back(std::vector{zero()}, group.options->clone());
    add(of_stand_ins);
    wrapped().optimizer().state().clear();
  }

  void update(const Step& step) override {
    for (std::size_t i = 0; i < step.groups.size(); ++i) {
      const StockState wanted = trial_step(i, *step.groups[i].options);
      std::vector<Job> jobs;
      std::vector<Task> tasks;
      for_each_finite(step.groups[i].targets, [&](const Target& target, double scale) {
        State& state = states_[target.parameter];
        const Task& task = tasks.emplace_back(Task{&state, scale, state.moments.empty()});
        Job& job =
            jobs.emplace_back(Job{{target.param, Access::kUpdate}, {target.sum, Access::kRead}});
        for (const auto& [name, moment] : wanted.moments) {
          Slab& slab = state.moments[name];
          if (!slab.defined()) {
            slab = offloader().zeros(offloader().tiers().state, target.param.numel(),
                                     target.param.dtype());
          }
          job.push_back({slab, task.is_first ? Access::kWrite : Access::kUpdate});
        }
      });
      offloader().sweep(jobs, [&](std::span<const Chunk> chunks) {
        for (const Chunk& chunk : chunks) step_chunk(i, tasks[chunk.job], wanted, chunk);
      });
    }
  }

  int moment_count(std::size_t group, const optim::OptimizerOptions& options) override {
    return static_cast<int>(trial_step(group, options).moments.size());
  }
  State state(int parameter) override { return states_[parameter]; }
  void set_state(int parameter, State state) override { states_[parameter] = std::move(state); }

 private:
  struct Task {
    State* state;
    double scale;
    bool is_first;
  };

  at::Tensor zero() const { return at::zeros({1}, offloader().home()); }

  // Sets the options, and shows which moments they need.
  StockState trial_step(std::size_t group, const optim::OptimizerOptions& options) {
    wrapped().set_options(group, options);
    return step_alone(group, zero(), zero(), {});
  }

  // The chunk has the parameter, its sum, and the moments that `wanted` names.
  void step_chunk(std::size_t group, const Task& task, const StockState& wanted,
                  const Chunk& chunk) {
    StockState own{task.state->step};
    auto next = chunk.tensors.begin() + 2;
    for (const auto& [name, moment] : wanted.moments) own.moments[name] = *next++;
    kernels::cast(chunk.tensors[1], chunk.tensors[1], task.scale);
    const StockState after =
        step_alone(group, chunk.tensors[0], chunk.tensors[1], task.is_first ? StockState() : own);
    for (const auto& [name, moment] : own.moments) moment.copy_(after.moments.at(name));
    if (chunk.is_last) task.state->step = after.step;
  }

  StockState step_alone(std::size_t group, const at::Tensor& values, const at::Tensor& gradient,
                        StockState state) {
    optim::Optimizer& optimizer = wrapped().optimizer();
    at::Tensor& stand_in = optimizer.param_groups()[group].params()[0];
    const at::Tensor idle = std::exchange(stand_in, values.tensor_data());
    stand_in.mutable_grad() = gradient;
    put_state(optimizer, stand_in, std::move(state));
    optimizer.step();
    StockState after = get_state(optimizer, stand_in);
    optimizer.state().clear();
    stand_in = idle;
    return after;
  }

  std::map<int, State> states_;  // By parameter.
};

}  // namespace

std::unique_ptr<UpdateRule> make_slice_rule(ModelState& model, const WrappedType& type) {
  if (model.context.offloader->works_in_place())
    return std::make_unique<InPlaceRule>(model.context, type);
  if (!is_stock(*type.type)) {
    throw Error(
        "this offload policy steps a part of the model at a time, which only SGD, Adam, AdamW, "
        "RMSprop and Adagrad are known to allow. Use UpdateScope::kPerTensor, or a plain "
        "CPUOffloadPolicy");
  }
  return std::make_unique<ChunkedRule>(model.context, type);
}

}  // namespace lockstep::internal
