#include "lockstep/fsdp/optim/hyperparameters.h"

#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/lbfgs.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include <type_traits>

#include "absl/strings/str_cat.h"
#include "lockstep/collectives/error.h"
#include "lockstep/fsdp/optim/rule_options.h"

namespace lockstep::internal {
namespace {

namespace optim = torch::optim;

template <typename Options, typename Visit>
void visit_adam(Options& options, const Visit& visit) {
  visit("beta1", std::get<0>(options.betas()));
  visit("beta2", std::get<1>(options.betas()));
  visit("eps", options.eps());
  visit("weight_decay", options.weight_decay());
  if constexpr (requires { options.amsgrad(); }) visit("amsgrad", options.amsgrad());
}

// Calls visit(name, field) for each option, which it may change. Checkpoints store the names.
template <typename Visit>
void visit_fields(optim::OptimizerOptions& options, const Visit& visit) {
  double lr = options.get_lr();
  visit("lr", lr);
  options.set_lr(lr);
  if (auto* adamw = dynamic_cast<optim::AdamWOptions*>(&options)) {
    visit_adam(*adamw, visit);
  } else if (auto* adam = dynamic_cast<optim::AdamOptions*>(&options)) {
    visit_adam(*adam, visit);
  } else if (auto* sgd = dynamic_cast<optim::SGDOptions*>(&options)) {
    visit("momentum", sgd->momentum());
    visit("dampening", sgd->dampening());
    visit("weight_decay", sgd->weight_decay());
    visit("nesterov", sgd->nesterov());
  } else if (auto* rmsprop = dynamic_cast<optim::RMSpropOptions*>(&options)) {
    visit("alpha", rmsprop->alpha());
    visit("eps", rmsprop->eps());
    visit("weight_decay", rmsprop->weight_decay());
    visit("momentum", rmsprop->momentum());
    visit("centered", rmsprop->centered());
  } else if (auto* adagrad = dynamic_cast<optim::AdagradOptions*>(&options)) {
    visit("lr_decay", adagrad->lr_decay());
    visit("weight_decay", adagrad->weight_decay());
    visit("eps", adagrad->eps());
  } else if (auto* muon = dynamic_cast<MuonOptions*>(&options)) {
    visit("weight_decay", muon->weight_decay());
    visit("momentum", muon->momentum());
    visit("nesterov", muon->nesterov());
    visit("ns_a", std::get<0>(muon->ns_coefficients()));
    visit("ns_b", std::get<1>(muon->ns_coefficients()));
    visit("ns_c", std::get<2>(muon->ns_coefficients()));
    visit("eps", muon->eps());
    visit("ns_steps", muon->ns_steps());
    bool matches = muon->adjust_lr_fn() == MuonScaling::kMatchRmsAdamW;
    visit("match_rms_adamw", matches);
    muon->adjust_lr_fn(matches ? MuonScaling::kMatchRmsAdamW : MuonScaling::kOriginal);
  } else if (auto* one_bit = dynamic_cast<OneBitAdamOptions*>(&options)) {
    visit_adam(*one_bit, visit);
    visit("compress_after", one_bit->compress_after());
  }
}

}  // namespace

std::vector<double> read_hyperparameters(optim::OptimizerOptions& options) {
  std::vector<double> values;
  visit_fields(options, [&](const char* /*name*/, double value) { values.push_back(value); });
  return values;
}

std::vector<std::string> hyperparameter_names(optim::OptimizerOptions& options) {
  std::vector<std::string> names;
  visit_fields(options, [&](const char* name, double /*value*/) { names.emplace_back(name); });
  return names;
}

void write_hyperparameters(optim::OptimizerOptions& options, std::span<const double> values) {
  std::size_t next = 0;
  visit_fields(options, [&]<typename Field>(const char* /*name*/, Field& field) {
    field = static_cast<Field>(values[next++]);
  });
}

std::string describe_hyperparameters(optim::OptimizerOptions& options) {
  std::string text;
  visit_fields(options, [&](const char* name, double value) {
    if (value != 0 || text.empty())
      absl::StrAppend(&text, text.empty() ? "" : " ", name, "=", value);
  });
  return text;
}

std::string optimizer_kind(const optim::OptimizerOptions& options) {
  if (dynamic_cast<const optim::AdamWOptions*>(&options) != nullptr) return "AdamW";
  if (dynamic_cast<const optim::AdamOptions*>(&options) != nullptr) return "Adam";
  if (dynamic_cast<const optim::SGDOptions*>(&options) != nullptr) return "SGD";
  if (dynamic_cast<const optim::RMSpropOptions*>(&options) != nullptr) return "RMSprop";
  if (dynamic_cast<const optim::AdagradOptions*>(&options) != nullptr) return "Adagrad";
  if (dynamic_cast<const MuonOptions*>(&options) != nullptr) return "Muon";
  if (dynamic_cast<const OneBitAdamOptions*>(&options) != nullptr) return "1-bit Adam";
  return "custom";
}

void refuse_line_search(const optim::OptimizerOptions& options) {
  if (dynamic_cast<const optim::LBFGSOptions*>(&options) != nullptr) {
    throw Error(
        "LBFGS cannot be sharded: within one step it evaluates the loss again at other weights. "
        "Use an optimizer that needs one gradient a step");
  }
}

}  // namespace lockstep::internal
