// A mixture of experts in place of a block's MLP, with transformers' names, shapes and router.
#pragma once

#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>

#include "lockstep/examples/transformer/model/projection.h"
#include "lockstep/fsdp/experts.h"
#include "lockstep/tools/transformer/llama_config.h"

namespace transformer {

/// A layer's result, and if it has a router, what that did: [1, 2, experts]. The first row has the
/// tokens that chose each expert, and the second the sum of its probabilities.
struct Routed {
  at::Tensor x;
  at::Tensor usage{};
};

struct MixtureImpl : torch::nn::Module {
  MixtureImpl(const LlamaConfig& config, bool fused);
  /// If `is_real` is defined, it is [batch, length], and the usage leaves the other tokens out.
  Routed forward(const at::Tensor& x, const at::Tensor& is_real);

  MixtureConfig config;
  Projection gate;
  lockstep::Experts experts;
};
TORCH_MODULE(Mixture);

/// transformers' load-balancing loss, from all layers' usage.
at::Tensor load_balancing_loss(const at::Tensor& usage, const MixtureConfig& config);

}  // namespace transformer
