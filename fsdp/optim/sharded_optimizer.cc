#include "lockstep/fsdp/optim/sharded_optimizer.h"

#include <c10/util/Type.h>
#include <algorithm>
#include <cmath>
#include <exception>
#include <utility>

#include "absl/crc/crc32c.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "lockstep/collectives/consensus.h"
#include "lockstep/collectives/network/wire.h"
#include "lockstep/fsdp/optim/hyperparameters.h"
#include "lockstep/fsdp/optim/own_options.h"

namespace lockstep::internal {

namespace optim = torch::optim;

ShardedOptimizer::ShardedOptimizer(std::shared_ptr<Engine> engine, std::unique_ptr<UpdateRule> rule,
                                   const optim::OptimizerOptions& defaults,
                                   const OptionsType& options_type, Groups& groups)
    : engine_(std::move(engine)),
      rule_(std::move(rule)),
      defaults_(defaults.clone()),
      options_type_(options_type),
      groups_(&groups),
      group_of_(engine_->layout().parameters.size()) {}

ShardedOptimizer::~ShardedOptimizer() {
  const Runtime::Lock lock(engine_->runtime());
  engine_->runtime().sequencer().remove(id_);
}

void ShardedOptimizer::start(const Groups& groups, CallSite site) {
  const Runtime::Lock lock = engine_->runtime().enter();
  const std::vector<UpdateRule::NewGroup> added = check_new(groups);
  std::vector<std::vector<int>> members;
  std::vector<std::size_t> sizes;
  std::vector<std::string> kinds;
  for (const UpdateRule::NewGroup& group : added) {
    sizes.push_back(members.emplace_back(group.parameters).size());
    kinds.push_back(optimizer_kind(*group.options));
  }
  if (std::ranges::count(sizes, 0) == std::ssize(sizes))
    throw Error("the optimizer was given no parameters");
  const Meeting creation{.arguments = encode(context().id, rule_->describe(), members, kinds),
                         .description = absl::StrCat(
                             "a new optimizer (", rule_->describe(), ") for model #", context().id,
                             ", with groups of ", absl::StrJoin(sizes, ", "), " parameters"),
                         .needs_everyone = true};
  Sequencer& sequencer = engine_->runtime().sequencer();
  std::exception_ptr error;
  sequencer.meet(creation, site, [&](const Attendance& /*attendance*/) {
    error = recoverable([&] { add(added); });
    if (!error) id_ = sequencer.add_borrowed(*this);
  });
  if (error) std::rethrow_exception(error);
}

void ShardedOptimizer::add_group(const optim::OptimizerParamGroup& group, CallSite site) {
  const Runtime::Lock lock = engine_->runtime().enter();
  check_groups_unchanged();
  const std::vector<UpdateRule::NewGroup> added = check_new({&group, 1});
  const auto& [options, parameters] = added.front();
  const bool are_complete =
      !group.has_options() || opaque_memory_of(*options, options_type_).empty();
  const Meeting meeting =
      Meeting::of(id_, kAddGroup,
                  absl::StrCat("add_param_group(", parameters.size(), " parameters, ",
                               describe_options(*options), ") on optimizer #", id_),
                  optimizer_kind(*options), parameters, encode_options(*options, are_complete));
  std::exception_ptr error;
  engine_->runtime().sequencer().meet(meeting, site, [&](const Attendance& /*attendance*/) {
    error = recoverable([&] { add(added); });
  });
  if (error) std::rethrow_exception(error);
}

void ShardedOptimizer::step(bool had_closure, CallSite site) {
  const Runtime::Lock lock = engine_->runtime().enter();
  check_groups_unchanged();
  engine_->state().module.require_same_parameters();
  engine_->state().shards.check_changeable();
  context().require_values();
  const double factor = schedule_factor();
  std::vector<std::string> encoded;
  std::vector<std::string> described;
  for (std::size_t i = 0; i < known_.size(); ++i) {
    optim::OptimizerOptions& options = (*groups_)[i].options();
    encoded.push_back(encode_options(
        options, opaque_memory_of(options, options_type_) == known_[i].stepped_options));
    described.push_back(describe_options(options));
  }
  if (schedule_) described.push_back(absl::StrCat("schedule factor ", factor));
  if (had_closure) described.emplace_back("a closure");
  Meeting meeting = Meeting::of(
      id_, kStep, absl::StrCat("step(", absl::StrJoin(described, "; "), ") on optimizer #", id_),
      factor, had_closure, encoded);
  meeting.advice =
      "A scheduler that counts its own steps falls behind on a rank that has joined. Use "
      "Optimizer::set_schedule instead.";
  engine_->runtime().sequencer().meet(
      meeting, site, [&](const Attendance& attendance) { update(attendance, factor, had_closure); },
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

std::string ShardedOptimizer::own_options(std::size_t group) const {
  check_groups_unchanged();
  optim::OptimizerOptions& options = groups_->at(group).options();
  if (opaque_memory_of(options, options_type_) != known_[group].first_options)
    refuse_opaque_options("a checkpoint");
  return read_own_options(options, options_type_);
}

void ShardedOptimizer::attend(const Meeting& meeting, const Attendance& attendance) {
  WireReader arguments(meeting.arguments);
  if (meeting.kind == kAddGroup) {
    auto blank = rule_->blank_options(arguments.next<std::string>());
    const UpdateRule::NewGroup group{blank ? std::move(blank) : defaults_->clone(),
                                     arguments.next<std::vector<int>>()};
    adopt_options(*group.options, arguments.next<std::string>());
    recoverable([&] { add({&group, 1}); });  // A failure is for the active ranks to handle.
    return;
  }
  double factor = 1;
  bool had_closure = false;
  std::vector<std::string> encoded;
  arguments.read(factor, had_closure, encoded);
  for (std::size_t i = 0; i < encoded.size(); ++i)
    adopt_options(groups_->at(i).options(), encoded[i]);
  update(attendance, factor, had_closure);
}

std::vector<UpdateRule::NewGroup> ShardedOptimizer::check_new(
    std::span<const optim::OptimizerParamGroup> groups) const {
  engine_->state().module.require_same_parameters();
  const Layout& layout = engine_->layout();
  std::vector<UpdateRule::NewGroup> checked;
  std::vector<int> all = parameters_;
  for (const optim::OptimizerParamGroup& group : groups) {
    // Unmerged, unlike in libtorch's add_param_group, which differs between versions.
    UpdateRule::NewGroup& added = checked.emplace_back(
        UpdateRule::NewGroup{(group.has_options() ? group.options() : *defaults_).clone()});
    refuse_line_search(*added.options);
    rule_->check_options(*added.options);
    for (const at::Tensor& tensor : group.params())
      all.push_back(added.parameters.emplace_back(layout.index_of(tensor, "the optimizer")));
    rule_->check_parameters(added);
  }
  std::ranges::sort(all);
  if (const auto twice = std::ranges::adjacent_find(all); twice != all.end()) {
    throw Error(absl::StrCat("the optimizer was given parameter '", layout.parameters[*twice].name,
                             "' twice. ShardedModel::parameters() lists tied parameters once"));
  }
  return checked;
}

void ShardedOptimizer::add(std::span<const UpdateRule::NewGroup> groups) {
  rule_->add_groups(groups);
  const std::size_t first = known_.size();
  for (const auto& [options, parameters] : groups) {
    std::vector<at::Tensor> tensors;
    for (const int parameter : parameters) {
      tensors.push_back(engine_->layout().parameters[parameter].tensor);
      group_of_[parameters_.emplace_back(parameter)] = known_.size();
    }
    const std::string memory = opaque_memory_of(
        groups_->emplace_back(std::move(tensors), options->clone()).options(), options_type_);
    known_.push_back({parameters, memory, memory});
  }
  std::ranges::sort(parameters_);
  reserve_state(first);
  choose_how_replicas_sum();
}

void ShardedOptimizer::reserve_state(std::size_t first_group) {
  const Layout& layout = engine_->layout();
  std::vector<std::int64_t> sizes;
  for (std::size_t i = first_group; i < known_.size(); ++i) {
    const int count = rule_->moment_count(i, (*groups_)[i].options());
    for (const int parameter : known_[i].parameters) {
      if (layout.parameters[parameter].tensor.requires_grad())
        sizes.insert(sizes.end(), count, layout.shard_of(parameter).bytes());
    }
  }
  Offloader& offloader = *context().offloader;
  offloader.reserve(offloader.tiers().state, sizes, "the optimizer's state");
}

void ShardedOptimizer::check_groups_unchanged() const {
  const auto is_parameter = [&](const at::Tensor& tensor, int parameter) {
    return tensor.is_same(engine_->layout().parameters[parameter].tensor);
  };
  const auto is_unchanged = [&](const optim::OptimizerParamGroup& group, const Known& known) {
    return std::ranges::equal(group.params(), known.parameters, is_parameter);
  };
  if (std::ranges::equal(*groups_, known_, is_unchanged)) return;
  throw Error(
      "the parameters in this optimizer's groups were changed behind its back. Add them with "
      "lockstep::Optimizer::add_param_group, not through a torch::optim::Optimizer. To stop "
      "training one, freeze it");
}

std::string ShardedOptimizer::encode_options(optim::OptimizerOptions& options,
                                             bool are_complete) const {
  return encode(are_complete, read_own_options(options, options_type_),
                read_hyperparameters(options));
}

void ShardedOptimizer::adopt_options(optim::OptimizerOptions& options,
                                     const std::string& encoded) const {
  WireReader reader(encoded);
  if (!reader.next<bool>()) refuse_opaque_options("a rank that has joined");
  write_own_options(options, reader.next<std::string>());
  write_hyperparameters(options, reader.next<std::vector<double>>());
}

std::string ShardedOptimizer::describe_options(optim::OptimizerOptions& options) const {
  std::string text = describe_hyperparameters(options);
  if (const std::string own = read_own_options(options, options_type_); !own.empty()) {
    absl::StrAppend(&text,
                    " checksum=", absl::Hex(static_cast<std::uint32_t>(absl::ComputeCrc32c(own))));
  }
  return text;
}

void ShardedOptimizer::refuse_opaque_options(const char* receiver) const {
  throw Error(absl::StrCat("more than the learning rate has changed in a group's ",
                           c10::demangle(options_type_.type->name()),
                           ", which cannot be passed on to ", receiver,
                           ". Override both of that type's serialize functions"));
}

void ShardedOptimizer::update(const Attendance& attendance, double schedule_factor,
                              bool had_closure) {
  choose_how_replicas_sum();
  UpdateRule::Step step{.had_closure = had_closure, .count = step_count_};
  for (std::size_t i = 0; i < known_.size(); ++i) {
    optim::OptimizerOptions& options = (*groups_)[i].options();
    known_[i].stepped_options = opaque_memory_of(options, options_type_);
    step.groups.push_back({options.clone()});
    step.groups.back().options->set_lr(options.get_lr() * schedule_factor);
  }
  const Layout& layout = engine_->layout();
  const auto apply_rule = [&](std::span<const Gradient> gradients) {
    for (const Gradient& gradient : gradients) {
      step.groups[group_of_[gradient.parameter]].targets.push_back(
          {gradient, layout.shard_of(gradient.parameter),
           layout.rounded_shard_of(gradient.parameter)});
    }
    rule_->update(step);
  };
  if (engine_->step(attendance, parameters_, {rule_->rounds(), rule_->changes_all()}, apply_rule))
    ++step_count_;
  choose_how_replicas_sum();
}

void ShardedOptimizer::choose_how_replicas_sum() const {
  for (std::size_t i = 0; i < known_.size(); ++i) {
    const bool is_apart = rule_->takes_replicas_apart((*groups_)[i].options(), step_count_);
    for (const int parameter : known_[i].parameters)
      context().keeps_replicas_apart[parameter] = is_apart;
  }
}

}  // namespace lockstep::internal
