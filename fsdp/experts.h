#pragma once

#include <ATen/core/Tensor.h>
#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>
#include <vector>

#include "lockstep/fsdp/local_experts.h"

namespace lockstep {

/// The experts of a mixture, without the router. It works in any module, sharded or not, and
/// ShardOptions::expert_parallel spreads it over ranks.
class ExpertsImpl : public torch::nn::Module {
 public:
  /// Registers the weights as parameters. Throws unless they are floating-point and contiguous, and
  /// have one number of experts.
  ExpertsImpl(std::vector<ExpertWeight> weights, ExpertFunction function);

  /// `tokens` is [..., width]. `choices`, of int64, and `gates` are [..., experts for each token].
  /// Returns each token's sum of its experts' results times their gates. No token is dropped.
  ///
  /// Not collective: other ranks serve it, forward and backward, as they do a gather. It waits for
  /// the device once. It has no second derivative.
  at::Tensor forward(const at::Tensor& tokens, const at::Tensor& choices, const at::Tensor& gates);

  const std::vector<ExpertWeight>& weights() const { return weights_; }
  const ExpertFunction& function() const { return function_; }

 private:
  std::vector<ExpertWeight> weights_;
  ExpertFunction function_;
};
TORCH_MODULE(Experts);

}  // namespace lockstep
