// The options of Lockstep's own update rules, for the groups of an Optimizer.
#pragma once

#include <torch/arg.h>
#include <torch/optim/optimizer.h>
#include <cstdint>
#include <tuple>

namespace lockstep {

/// By what Muon multiplies the learning rate for a matrix of A rows and B columns.
enum class MuonScaling : std::uint8_t {
  kOriginal,       ///< The root of max(1, A / B).
  kMatchRmsAdamW,  ///< 0.2 times the root of max(A, B), so that AdamW's rate and decay carry over.
};

/// torch.optim.Muon, with its defaults. Each matrix is orthogonalised once, on one rank. A
/// parameter of three dimensions is a stack of matrices, as experts' weights are. Others are
/// refused.
struct MuonOptions : torch::optim::OptimizerCloneableOptions<MuonOptions> {
  using Coefficients = std::tuple<double, double, double>;

  explicit MuonOptions(double lr = 1e-3) : lr_(lr) {}

  TORCH_ARG(double, lr);
  TORCH_ARG(double, weight_decay) = 0.1;
  TORCH_ARG(double, momentum) = 0.95;
  TORCH_ARG(bool, nesterov) = true;
  TORCH_ARG(Coefficients, ns_coefficients) = Coefficients(3.4445, -4.7750, 2.0315);
  TORCH_ARG(double, eps) = 1e-7;
  TORCH_ARG(std::int64_t, ns_steps) = 5;
  TORCH_ARG(MuonScaling, adjust_lr_fn) = MuonScaling::kOriginal;

 public:
  double get_lr() const override { return lr(); }
  void set_lr(double value) override { lr(value); }
};

/// 1-bit Adam. It is AdamW for the optimizer's first `compress_after` steps. Then the variance is
/// frozen, and replicas exchange their momenta, in a bit for each element, in place of their
/// gradients. From then on no element moves by more than the learning rate in a step, and
/// clip_grad_norm_ works with an upper bound of the norm: the root mean square of the replicas'
/// own.
struct OneBitAdamOptions : torch::optim::OptimizerCloneableOptions<OneBitAdamOptions> {
  using Betas = std::tuple<double, double>;

  OneBitAdamOptions(double lr, std::int64_t compress_after)
      : lr_(lr), compress_after_(compress_after) {}

  TORCH_ARG(double, lr);
  /// At least 1. About 15% of a run is usual.
  TORCH_ARG(std::int64_t, compress_after);
  TORCH_ARG(Betas, betas) = Betas(0.9, 0.999);
  TORCH_ARG(double, eps) = 1e-8;
  TORCH_ARG(double, weight_decay) = 1e-2;

 public:
  double get_lr() const override { return lr(); }
  void set_lr(double value) override { lr(value); }
};

}  // namespace lockstep
