#include "lockstep/fsdp/optim/stock_state.h"

#include <ATen/ops/full_like.h>
#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include <typeinfo>
#include <utility>

#include "lockstep/collectives/error.h"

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
      "this optimizer keeps a kind of state that is not libtorch's, so a checkpoint cannot hold "
      "it. Override the optimizer's save and load");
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

template <typename... Types>
bool is_among(const std::type_info& type) {
  return (... || (type == typeid(Types)));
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

}  // namespace

bool is_stock(const std::type_info& type) {
  return is_among<optim::SGD, optim::Adam, optim::AdamW, optim::RMSprop, optim::Adagrad>(type) ||
         is_among<optim::SGDOptions, optim::AdamOptions, optim::AdamWOptions, optim::RMSpropOptions,
                  optim::AdagradOptions>(type);
}

StockState get_state(optim::Optimizer& optimizer, const at::Tensor& parameter) {
  const auto found = optimizer.state().find(parameter.unsafeGetTensorImpl());
  if (found == optimizer.state().end()) return {};
  // What could not be put back must not be taken.
  const std::unique_ptr<optim::OptimizerParamState> stock = new_state(optimizer.defaults());
  const optim::OptimizerParamState& restorable = *stock;
  const optim::OptimizerParamState& kept = *found->second;
  if (typeid(kept) != typeid(restorable)) refuse_unknown_state();
  const Fields fields = fields_of(*found->second);
  StockState state;
  if (fields.step != nullptr) state.step = *fields.step;
  for (const auto& [name, moment] : fields.moments) {
    if (!moment->defined()) continue;
    if (moment->sizes() != parameter.sizes() || moment->dtype() != parameter.dtype())
      refuse_unknown_state();
    state.moments[name] = moment->detach();
  }
  return state;
}

void put_state(optim::Optimizer& optimizer, const at::Tensor& parameter, StockState state) {
  optimizer.state().erase(parameter.unsafeGetTensorImpl());
  // Adagrad alone makes its state when it is constructed.
  const auto* adagrad = dynamic_cast<const optim::AdagradOptions*>(&optimizer.defaults());
  if (adagrad != nullptr && state.moments.empty()) {
    state.moments["sum"] = at::full_like(parameter.detach(), adagrad->initial_accumulator_value());
  }
  if (state.moments.empty()) return;
  std::unique_ptr<optim::OptimizerParamState> stock = new_state(optimizer.defaults());
  const Fields fields = fields_of(*stock);
  if (fields.step != nullptr) *fields.step = state.step.value_or(0);
  for (const auto& [name, moment] : fields.moments) *moment = state.moments[name];
  optimizer.state()[parameter.unsafeGetTensorImpl()] = std::move(stock);
}

}  // namespace lockstep::internal
