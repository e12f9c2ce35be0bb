// Optimizers as users write them. None is elementwise in the way that libtorch's are.

#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/ops/zeros_like.h>
#include <torch/optim/adam.h>
#include <torch/optim/sgd.h>
#include <torch/serialize/archive.h>
#include <torch/utils.h>
#include <cmath>
#include <cstdint>
#include <memory>
#include <vector>

namespace lockstep::testing {

// Calls visit(options, parameter) for each parameter that has a gradient.
template <typename Options, typename Visit>
void for_each_gradient(torch::optim::Optimizer& optimizer, const Visit& visit) {
  const torch::NoGradGuard no_grad;
  for (torch::optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    for (at::Tensor& parameter : group.params()) {
      if (parameter.grad().defined()) visit(dynamic_cast<Options&>(group.options()), parameter);
    }
  }
}

template <typename Options>
struct OwnOptimizer : torch::optim::Optimizer {
  OwnOptimizer(const std::vector<torch::optim::OptimizerParamGroup>& groups,
               const Options& defaults)
      : Optimizer(groups, std::make_unique<Options>(defaults)) {}
};

// Depends on each tensor's norm, and keeps libtorch's kind of state.
struct Lamb : OwnOptimizer<torch::optim::AdamOptions> {
  using OwnOptimizer::OwnOptimizer;

  at::Tensor step(LossClosure /*closure*/) override {
    for_each_gradient<torch::optim::AdamOptions>(*this, [this](const auto& options,
                                                               at::Tensor& parameter) {
      auto& slot = state_[parameter.unsafeGetTensorImpl()];
      if (!slot) {
        torch::optim::AdamParamState fresh;
        fresh.exp_avg(at::zeros_like(parameter)).exp_avg_sq(at::zeros_like(parameter));
        slot = std::make_unique<torch::optim::AdamParamState>(fresh);
      }
      auto& state = dynamic_cast<torch::optim::AdamParamState&>(*slot);
      const double correction = 1 - std::pow(0.9, ++state.step());
      const at::Tensor mean = state.exp_avg().lerp_(parameter.grad(), 0.1) / correction;
      const at::Tensor square =
          state.exp_avg_sq().lerp_(parameter.grad().square(), 0.1) / correction;
      const at::Tensor update = mean / (square.sqrt() + 1e-3);
      parameter.sub_(update * (options.lr() * (parameter.norm() + 0.1) / (update.norm() + 0.1)));
    });
    return {};
  }
};

// Decays only matrices, and updates with set_data.
struct MatrixDecay : OwnOptimizer<torch::optim::SGDOptions> {
  using OwnOptimizer::OwnOptimizer;

  at::Tensor step(LossClosure /*closure*/) override {
    for_each_gradient<torch::optim::SGDOptions>(
        *this, [](const auto& options, at::Tensor& parameter) {
          parameter.set_data((parameter * (parameter.dim() >= 2 ? 0.9 : 1)) -
                             (options.lr() * parameter.grad()));
        });
    return {};
  }
};

// Clips by the norm over all parameters.
struct Clipping : torch::optim::SGD {
  using SGD::SGD;

  at::Tensor step(LossClosure closure) override {
    double squares = 0;
    for_each_gradient<torch::optim::SGDOptions>(*this, [&](const auto&, const at::Tensor& each) {
      squares += each.grad().square().sum().item<double>();
    });
    for_each_gradient<torch::optim::SGDOptions>(*this, [&](const auto&, const at::Tensor& each) {
      each.grad().mul_(0.1 / std::sqrt(squares));
    });
    return SGD::step(closure);
  }
};

template <typename Derived>
struct DriftFields : torch::optim::OptimizerCloneableOptions<Derived> {
  double get_lr() const override { return lr; }
  void set_lr(double value) override { lr = value; }

  double lr = 0.05;
  double keep = 0.5;
};

struct OpaqueOptions : DriftFields<OpaqueOptions> {};

struct DriftOptions : DriftFields<DriftOptions> {
  void serialize(torch::serialize::OutputArchive& archive) const override {
    archive.write("keep", c10::IValue(keep));
  }
  void serialize(torch::serialize::InputArchive& archive) override {
    c10::IValue value;
    archive.read("keep", value);
    keep = value.toDouble();
  }
};

// Momentum in members, which nothing saves. It is elementwise.
template <typename Options>
struct Forgetful : OwnOptimizer<Options> {
  using OwnOptimizer<Options>::OwnOptimizer;

  at::Tensor step(torch::optim::Optimizer::LossClosure /*closure*/) override {
    ++steps;
    std::int64_t index = 0;
    for_each_gradient<Options>(*this, [&](const Options& options, at::Tensor& parameter) {
      if (index == std::ssize(moments)) moments.push_back(at::zeros_like(parameter));
      parameter.sub_(moments[index++].mul_(options.keep).add_(parameter.grad()),
                     options.lr / static_cast<double>(steps));
    });
    return {};
  }

  std::int64_t steps = 0;
  std::vector<at::Tensor> moments;
};

template <typename Options>
struct Drift : Forgetful<Options> {
  using Forgetful<Options>::Forgetful;

  void save(torch::serialize::OutputArchive& archive) const override {
    archive.write("steps", c10::IValue(this->steps));
    archive.write("moments", c10::IValue(this->moments));
  }
  void load(torch::serialize::InputArchive& archive) override {
    c10::IValue value;
    archive.read("steps", value);
    this->steps = value.toInt();
    archive.read("moments", value);
    this->moments = value.toTensorVector();
  }
};

}  // namespace lockstep::testing
