#include "lockstep/fsdp/optim/mixed_rule.h"

#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>
#include <algorithm>
#include <map>
#include <typeinfo>
#include <utility>
#include <vector>

#include "lockstep/fsdp/optim/adamw_rule.h"
#include "lockstep/fsdp/optim/hyperparameters.h"
#include "lockstep/fsdp/optim/muon_rule.h"
#include "lockstep/fsdp/optim/one_bit_adam_rule.h"
#include "lockstep/fsdp/optim/rule_options.h"
#include "lockstep/fsdp/optim/slice_rules.h"

namespace lockstep::internal {
namespace {

namespace optim = torch::optim;

class MixedRule final : public UpdateRule {
 public:
  explicit MixedRule(ModelState& model) {
    add_kind(optim::AdamWOptions(), make_adamw_rule(model));
    add_kind(MuonOptions(), make_muon_rule(model));
    add_kind(OneBitAdamOptions(0, 1), make_one_bit_adam_rule(model));
    add_stock<optim::SGD>(model, optim::SGDOptions(0));
    add_stock<optim::Adam>(model, optim::AdamOptions());
    add_stock<optim::RMSprop>(model, optim::RMSpropOptions());
    add_stock<optim::Adagrad>(model, optim::AdagradOptions());
  }

  std::string describe() const override { return "with a rule for each group"; }
  void check_options(const optim::OptimizerOptions& options) const override {
    kinds_[kind_of(options)].rule->check_options(options);
  }
  void check_parameters(const NewGroup& group) const override {
    kinds_[kind_of(*group.options)].rule->check_parameters(group);
  }

  std::unique_ptr<optim::OptimizerOptions> blank_options(const std::string& kind) const override {
    return std::ranges::find(kinds_, kind,
                             [](const Kind& each) { return optimizer_kind(*each.blank); })
        ->blank->clone();
  }

  void add_groups(std::span<const NewGroup> groups) override {
    for (const NewGroup& group : groups) {
      Kind& kind = kinds_[kind_of(*group.options)];
      kind.rule->add_groups({&group, 1});
      kind.groups.push_back(group_count_++);
      for (const int parameter : group.parameters) rules_[parameter] = kind.rule.get();
    }
  }

  int moment_count(std::size_t group, const optim::OptimizerOptions& options) override {
    const Kind& kind = kinds_[kind_of(options)];
    return kind.rule->moment_count(std::ranges::find(kind.groups, group) - kind.groups.begin(),
                                   options);
  }
  bool takes_replicas_apart(const optim::OptimizerOptions& options,
                            std::int64_t steps) const override {
    return kinds_[kind_of(options)].rule->takes_replicas_apart(options, steps);
  }
  bool rounds() const override {
    return std::ranges::all_of(
        kinds_, [](const Kind& kind) { return kind.groups.empty() || kind.rule->rounds(); });
  }

  void update(const Step& step) override {
    for (const Kind& kind : kinds_) {
      Step own{.had_closure = step.had_closure, .count = step.count};
      for (const std::size_t group : kind.groups)
        own.groups.push_back({step.groups[group].options->clone(), step.groups[group].targets});
      if (!own.groups.empty()) kind.rule->update(own);
    }
  }

  State state(int parameter) override { return rules_.at(parameter)->state(parameter); }
  void set_state(int parameter, State state) override {
    rules_.at(parameter)->set_state(parameter, std::move(state));
  }

 private:
  struct Kind {
    std::unique_ptr<optim::OptimizerOptions> blank;
    std::unique_ptr<UpdateRule> rule;
    std::vector<std::size_t> groups{};
  };

  void add_kind(const optim::OptimizerOptions& blank, std::unique_ptr<UpdateRule> rule) {
    kinds_.push_back({blank.clone(), std::move(rule)});
  }
  template <typename Type, typename Options>
  void add_stock(ModelState& model, const Options& blank) {
    add_kind(blank, make_slice_rule(model, WrappedType::of<Type>(blank)));
  }

  std::size_t kind_of(const optim::OptimizerOptions& options) const {
    for (std::size_t i = 0; i < kinds_.size(); ++i) {
      const optim::OptimizerOptions& blank = *kinds_[i].blank;
      if (typeid(blank) == typeid(options)) return i;
    }
    throw Error(
        "an Optimizer's groups need the options of AdamW, Muon, 1-bit Adam, SGD, Adam, RMSprop or "
        "Adagrad. For any other, use Optimizer::wrap");
  }

  std::vector<Kind> kinds_;
  std::size_t group_count_ = 0;
  std::map<int, UpdateRule*> rules_;  // By parameter.
};

}  // namespace

std::unique_ptr<UpdateRule> make_mixed_rule(ModelState& model) {
  return std::make_unique<MixedRule>(model);
}

}  // namespace lockstep::internal
