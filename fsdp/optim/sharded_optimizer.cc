#include "lockstep/fsdp/optim/sharded_optimizer.h"

#include <ATen/ops/zeros.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "lockstep/collectives/network/wire.h"
#include "lockstep/fsdp/optim/hyperparameters.h"

namespace lockstep::internal {

ShardedOptimizer::ShardedOptimizer(std::shared_ptr<Engine> engine, Groups& groups,
                                   const RuleBuilder& build, CallSite site)
    : engine_(std::move(engine)),
      groups_(&groups),
      memberships_(engine_->layout().parameters.size()) {
  const Runtime::Lock lock = engine_->runtime().enter();
  rule_ = build(claim_parameters(), *context().offloader);

  std::string membership;
  for (const int parameter : parameters_)
    membership += encode(parameter, memberships_[parameter].group);
  const Meeting creation{
      .arguments = encode(context().id, membership),
      .description = absl::StrCat("a new optimizer for model #", context().id, ", with groups of ",
                                  absl::StrJoin(group_sizes_, ", "), " parameters"),
      .needs_everyone = true};
  Sequencer& sequencer = engine_->runtime().sequencer();
  sequencer.meet(creation, site, [&](const Attendance& /*attendance*/) {
    reserve_state();
    id_ = sequencer.add_borrowed(*this);
  });
}

ShardedOptimizer::~ShardedOptimizer() {
  const Runtime::Lock lock(engine_->runtime());
  engine_->runtime().sequencer().remove(id_);
}

void ShardedOptimizer::step(CallSite site) {
  const Runtime::Lock lock = engine_->runtime().enter();
  check_groups_unchanged();
  engine_->state().shards.check_changeable();
  context().require_values();
  const double factor = schedule_factor();
  std::vector<std::vector<double>> options;
  std::vector<std::string> described;
  for (torch::optim::OptimizerParamGroup& group : *groups_) {
    options.push_back(read_hyperparameters(group.options()));
    described.push_back(describe_hyperparameters(group.options()));
  }
  if (schedule_) described.push_back(absl::StrCat("schedule factor ", factor));
  Meeting meeting = Meeting::of(
      id_, 0, absl::StrCat("step(", absl::StrJoin(described, "; "), ") on optimizer #", id_),
      factor, options);
  meeting.advice =
      "A scheduler that counts its own steps falls behind on a rank that has joined. Use "
      "Optimizer::set_schedule instead.";
  engine_->runtime().sequencer().meet(
      meeting, site, [&](const Attendance& attendance) { update(attendance, factor); },
      [this] { return tally(); });
}

void ShardedOptimizer::zero_grad(CallSite site) {
  const Runtime::Lock lock = engine_->runtime().enter();
  engine_->zero_grad(parameters_, site);
}

double ShardedOptimizer::schedule_factor() const {
  const double factor = schedule_ ? schedule_(step_count_) : 1;
  if (!std::isfinite(factor) || factor < 0) {
    throw Error(absl::StrCat("the schedule gives a factor of ", factor, " for step ", step_count_));
  }
  return factor;
}

void ShardedOptimizer::attend(const Meeting& meeting, const Attendance& attendance) {
  double factor = 1;
  std::vector<std::vector<double>> options;
  WireReader(meeting.arguments).read(factor, options);
  for (std::size_t i = 0; i < options.size(); ++i) {
    write_hyperparameters(groups_->at(i).options(), options[i]);
  }
  update(attendance, factor);
}

ShardedOptimizer::Groups ShardedOptimizer::claim_parameters() {
  const Layout& layout = engine_->layout();
  const Offloader& offloader = *context().offloader;
  Groups shards;
  for (torch::optim::OptimizerParamGroup& group : *groups_) {
    require_elementwise(group.options());
    std::vector<at::Tensor> views;
    for (const at::Tensor& tensor : group.params()) {
      const int parameter = layout.index_of(tensor, "the optimizer");
      parameters_.push_back(parameter);
      memberships_[parameter] = {shards.size(), views.size()};
      const Slab owned = layout.shard_of(parameter);
      views.push_back(offloader.works_in_place()
                          ? owned.memory().tensor_data()
                          : at::zeros({1}, at::dtype(owned.dtype()).device(offloader.home())));
    }
    group_sizes_.push_back(views.size());
    shards.emplace_back(std::move(views), group.options().clone());
  }
  if (parameters_.empty()) throw Error("the optimizer was given no parameters");
  std::ranges::sort(parameters_);
  if (const auto twice = std::ranges::adjacent_find(parameters_); twice != parameters_.end()) {
    throw Error(absl::StrCat("the optimizer was given parameter '", layout.parameters[*twice].name,
                             "' twice. ShardedModel::parameters() lists tied parameters once"));
  }
  return shards;
}

void ShardedOptimizer::reserve_state() {
  std::vector<int> counts;
  for (std::size_t i = 0; i < groups_->size(); ++i) {
    counts.push_back(rule_->moment_count(i, (*groups_)[i].options()));
  }
  const Layout& layout = engine_->layout();
  std::vector<std::int64_t> sizes;
  for (const int parameter : parameters_) {
    if (!layout.parameters[parameter].tensor.requires_grad()) continue;
    sizes.insert(sizes.end(), counts[memberships_[parameter].group],
                 layout.shard_of(parameter).bytes());
  }
  Offloader& offloader = *context().offloader;
  offloader.reserve(offloader.tiers().state, sizes, "the optimizer's state");
}

void ShardedOptimizer::check_groups_unchanged() const {
  const auto size_of = [](const auto& group) { return group.params().size(); };
  if (!std::ranges::equal(*groups_, group_sizes_, {}, size_of)) {
    throw Error(
        "parameters cannot be added to or removed from a sharded optimizer. List frozen ones from "
        "the start, or make a second optimizer");
  }
}

void ShardedOptimizer::update(const Attendance& attendance, double schedule_factor) {
  std::vector<UpdateRule::Group> groups;
  for (torch::optim::OptimizerParamGroup& group : *groups_) {
    groups.push_back({group.options().clone()});
    groups.back().options->set_lr(group.options().get_lr() * schedule_factor);
  }
  const Layout& layout = engine_->layout();
  const auto apply_rule = [&](std::span<const Gradient> gradients) {
    for (const Gradient& gradient : gradients) {
      const auto& [group, index] = memberships_[gradient.parameter];
      groups[group].targets.push_back({gradient, index, layout.shard_of(gradient.parameter),
                                       layout.rounded_shard_of(gradient.parameter)});
    }
    rule_->update(groups);
  };
  if (engine_->step(attendance, parameters_, rule_->rounds(), apply_rule)) ++step_count_;
}

}  // namespace lockstep::internal
