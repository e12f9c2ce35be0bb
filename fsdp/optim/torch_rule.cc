#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include <cmath>
#include <utility>

#include "lockstep/collectives/error.h"
#include "lockstep/fsdp/optim/update_rule.h"
#include "lockstep/kernels/kernels.h"

namespace lockstep::internal {
namespace {

namespace optim = torch::optim;

// The fields of a stock optimizer's state.
struct Fields {
  std::int64_t* step;
  std::map<std::string, at::Tensor*> moments;
};

template <typename AdamState>
Fields adam_fields(AdamState& state) {
  return {&state.step(),
          {{"exp_avg", &state.exp_avg()},
           {"exp_avg_sq", &state.exp_avg_sq()},
           {"max_exp_avg_sq", &state.max_exp_avg_sq()}}};
}

[[noreturn]] void refuse_unknown_state() {
  throw Error(
      "a checkpoint can hold the state of SGD, Adam, AdamW, RMSprop and Adagrad, but not that of "
      "another torch::optim optimizer");
}

Fields fields_of(optim::OptimizerParamState& state) {
  if (auto* adamw = dynamic_cast<optim::AdamWParamState*>(&state)) return adam_fields(*adamw);
  if (auto* adam = dynamic_cast<optim::AdamParamState*>(&state)) return adam_fields(*adam);
  if (auto* sgd = dynamic_cast<optim::SGDParamState*>(&state)) {
    return {nullptr, {{"momentum_buffer", &sgd->momentum_buffer()}}};
  }
  if (auto* rmsprop = dynamic_cast<optim::RMSpropParamState*>(&state)) {
    return {&rmsprop->step(),
            {{"square_avg", &rmsprop->square_avg()},
             {"momentum_buffer", &rmsprop->momentum_buffer()},
             {"grad_avg", &rmsprop->grad_avg()}}};
  }
  if (auto* adagrad = dynamic_cast<optim::AdagradParamState*>(&state)) {
    return {&adagrad->step(), {{"sum", &adagrad->sum()}}};
  }
  refuse_unknown_state();
}

template <typename Options>
bool is(const optim::OptimizerOptions& options) {
  return dynamic_cast<const Options*>(&options) != nullptr;
}

std::unique_ptr<optim::OptimizerParamState> new_state(const optim::OptimizerOptions& options) {
  if (is<optim::AdamWOptions>(options)) return std::make_unique<optim::AdamWParamState>();
  if (is<optim::AdamOptions>(options)) return std::make_unique<optim::AdamParamState>();
  if (is<optim::SGDOptions>(options)) return std::make_unique<optim::SGDParamState>();
  if (is<optim::RMSpropOptions>(options)) return std::make_unique<optim::RMSpropParamState>();
  if (is<optim::AdagradOptions>(options)) return std::make_unique<optim::AdagradParamState>();
  refuse_unknown_state();
}

class TorchRule final : public UpdateRule {
 public:
  explicit TorchRule(std::unique_ptr<torch::optim::Optimizer> optimizer)
      : optimizer_(std::move(optimizer)) {}

  void update(std::span<const Group> groups) override {
    at::Tensor factor;
    double clipping = 1;
    for (std::size_t i = 0; i < groups.size(); ++i) {
      torch::optim::OptimizerParamGroup& shards = optimizer_->param_groups()[i];
      shards.set_options(groups[i].options->clone());
      for (const Gradient& gradient : groups[i].gradients) {
        if (!gradient.factor.is_same(factor)) {
          // A stock optimizer cannot skip on the device, so after clipping the host must look.
          factor = gradient.factor;
          clipping = factor.defined() ? factor.item<double>() : 1;
        }
        if (!std::isfinite(clipping)) continue;
        kernels::cast(gradient.sum, gradient.sum, gradient.scale * clipping);
        shards.params()[gradient.index].mutable_grad() = gradient.sum;
      }
    }
    optimizer_->step();
    optimizer_->zero_grad();
  }

  State state(std::size_t group, std::size_t index) override {
    const auto found = optimizer_->state().find(key(group, index));
    if (found == optimizer_->state().end()) return {};
    new_state(optimizer_->defaults());  // What could not be loaded must not be saved.
    const Fields fields = fields_of(*found->second);
    State state;
    if (fields.step != nullptr) state.step = *fields.step;
    for (const auto& [name, moment] : fields.moments) {
      if (moment->defined()) state.moments[name] = *moment;
    }
    return state;
  }

  void set_state(std::size_t group, std::size_t index, State state) override {
    optimizer_->state().erase(key(group, index));
    if (state.moments.empty()) return;
    std::unique_ptr<optim::OptimizerParamState> stock = new_state(optimizer_->defaults());
    const Fields fields = fields_of(*stock);
    if (fields.step != nullptr) *fields.step = state.step.value_or(0);
    for (const auto& [name, moment] : fields.moments) *moment = state.moments[name];
    optimizer_->state()[key(group, index)] = std::move(stock);
  }

 private:
  void* key(std::size_t group, std::size_t index) const {
    return optimizer_->param_groups()[group].params()[index].unsafeGetTensorImpl();
  }

  std::unique_ptr<torch::optim::Optimizer> optimizer_;
};

}  // namespace

std::unique_ptr<UpdateRule> make_torch_rule(std::unique_ptr<torch::optim::Optimizer> optimizer) {
  return std::make_unique<TorchRule>(std::move(optimizer));
}

}  // namespace lockstep::internal
