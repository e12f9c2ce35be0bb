// torch.optim.Muon's step, for a parameter that is whole. //tests/trainer:rules_test holds
// Lockstep's to the real one.
#pragma once

#include <ATen/ATen.h>
#include <torch/optim/adamw.h>
#include <algorithm>
#include <cmath>
#include <map>

namespace lockstep::testing {

// Muon with Nesterov's momentum on the first group's matrices, and AdamW on the others.
class PlainMuon : public torch::optim::Optimizer {
 public:
  static constexpr double kMomentum = 0.9;

  PlainMuon(const std::vector<torch::optim::OptimizerParamGroup>& groups,
            const torch::optim::AdamWOptions& defaults)
      : Optimizer(groups, std::make_unique<torch::optim::AdamWOptions>(defaults)),
        rest_({groups.back()}, defaults) {}

  at::Tensor step(LossClosure /*closure*/) override {
    const c10::AutoGradMode no_grad(false);
    const auto& options = static_cast<torch::optim::AdamWOptions&>(param_groups_[0].options());
    for (const at::Tensor& parameter : param_groups_[0].params()) {
      if (!parameter.grad().defined()) continue;
      const at::Tensor& momentum =
          momenta_.try_emplace(parameter.unsafeGetTensorImpl(), at::zeros_like(parameter))
              .first->second;
      const at::Tensor update =
          parameter.grad().lerp(momentum.lerp_(parameter.grad(), 1 - kMomentum), kMomentum);
      const double ratio =
          static_cast<double>(parameter.size(-2)) / static_cast<double>(parameter.size(-1));
      parameter.mul_(1 - (options.lr() * options.weight_decay()));
      for (std::int64_t i = 0; i < (parameter.dim() == 2 ? 1 : parameter.size(0)); ++i) {
        const auto matrix = [&](const at::Tensor& all) { return all.dim() == 2 ? all : all[i]; };
        matrix(parameter).add_(orthogonalised(matrix(update)),
                               -options.lr() * std::sqrt(std::max(1.0, ratio)));
      }
    }
    rest_.param_groups()[0].options().set_lr(param_groups_[1].options().get_lr());
    return rest_.step();
  }

 private:
  static at::Tensor orthogonalised(const at::Tensor& matrix) {
    if (matrix.size(0) > matrix.size(1)) return orthogonalised(matrix.t()).t();
    // Lockstep's own products, since another order of their sums would round differently in bf16.
    const at::ScalarType dtype = matrix.is_cpu() ? at::kFloat : at::kBFloat16;
    const auto add_product = [&](const at::Tensor& sum, const at::Tensor& a, const at::Tensor& b,
                                 double beta, double alpha) {
      return at::baddbmm(sum.to(dtype), a.to(dtype).unsqueeze(0), b.to(dtype).unsqueeze(0), beta,
                         alpha)[0]
          .to(at::kBFloat16);
    };
    at::Tensor x = matrix.to(at::kBFloat16);
    x = x / x.norm().clamp_min(1e-7);
    for (int step = 0; step < 5; ++step) {
      const at::Tensor gram = add_product(x.new_zeros({}), x, x.t(), 0, 1);
      x = add_product(x, add_product(gram, gram, gram, -4.7750, 2.0315), x, 3.4445, 1);
    }
    return x;
  }

  torch::optim::AdamW rest_;
  std::map<const c10::TensorImpl*, at::Tensor> momenta_;
};

}  // namespace lockstep::testing
