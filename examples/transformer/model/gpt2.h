// GPT-2 as an ordinary libtorch module, with the tensor names and shapes of transformers'
// GPT2LMHeadModel. It knows nothing about sharding.
#pragma once

#include <torch/nn/module.h>
#include <torch/nn/modules/container/modulelist.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/normalization.h>
#include <torch/nn/pimpl.h>

#include <cstdint>
#include <functional>

#include "lockstep/examples/transformer/model/packing.h"
#include "lockstep/examples/transformer/model/projection.h"
#include "lockstep/tools/transformer/gpt2_config.h"  // IWYU pragma: export

namespace transformer {

struct Gpt2AttentionImpl : torch::nn::Module {
  explicit Gpt2AttentionImpl(const Gpt2Config& config);
  at::Tensor forward(const at::Tensor& x, const Packing& packing);

  Gpt2Config config;
  Projection c_attn;
  Projection c_proj;
};
TORCH_MODULE(Gpt2Attention);

struct Gpt2MlpImpl : torch::nn::Module {
  explicit Gpt2MlpImpl(const Gpt2Config& config);
  at::Tensor forward(const at::Tensor& x);

  Gpt2Config config;
  Projection c_fc;
  Projection c_proj;
};
TORCH_MODULE(Gpt2Mlp);

struct Gpt2BlockImpl : torch::nn::Module {
  explicit Gpt2BlockImpl(const Gpt2Config& config);
  at::Tensor forward(const at::Tensor& x, const Packing& packing);

  torch::nn::LayerNorm ln_1;
  Gpt2Attention attn;
  torch::nn::LayerNorm ln_2;
  Gpt2Mlp mlp;
};
TORCH_MODULE(Gpt2Block);

/// Everything but the output head.
struct Gpt2BackboneImpl : torch::nn::Module {
  explicit Gpt2BackboneImpl(const Gpt2Config& config);
  at::Tensor forward(const at::Tensor& tokens, const Packing& packing);
  /// What forward() gives the first block.
  at::Tensor embed(const at::Tensor& tokens, const Packing& packing);

  Gpt2Config config;
  torch::nn::Embedding wte;
  torch::nn::Embedding wpe;
  torch::nn::ModuleList h;
  torch::nn::LayerNorm ln_f;
  /// How forward() runs each block. Replace it to wrap the blocks, as in activation checkpointing.
  std::function<at::Tensor(Gpt2Block, const at::Tensor&, const Packing&)> call_block;
};
TORCH_MODULE(Gpt2Backbone);

struct Gpt2Impl : torch::nn::Module {
  explicit Gpt2Impl(const Gpt2Config& config);
  /// Maps [batch, length] token ids to [batch, length, vocab_size] logits.
  at::Tensor forward(const at::Tensor& tokens) {
    return torch::linear(backbone(tokens, {}), head());
  }
  at::Tensor backbone(const at::Tensor& tokens, const Packing& packing) {
    return transformer(tokens, packing);
  }
  /// The head's weight, which is tied to the token embedding.
  const at::Tensor& head() const { return transformer->wte->weight; }

  Gpt2Backbone transformer;
};
TORCH_MODULE(Gpt2);

}  // namespace transformer
