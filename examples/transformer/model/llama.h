// Llama as an ordinary libtorch module, with the tensor names and shapes of transformers'
// LlamaForCausalLM. It knows nothing about sharding. With `fused` it uses Lockstep's operators.
#pragma once

#include <torch/nn/module.h>
#include <torch/nn/modules/container/modulelist.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/pimpl.h>

#include <cstdint>
#include <functional>

#include "lockstep/examples/transformer/model/projection.h"
#include "lockstep/tools/transformer/llama_config.h"  // IWYU pragma: export

namespace transformer {

struct RmsNormImpl : torch::nn::Module {
  RmsNormImpl(const LlamaConfig& config, bool fused);
  at::Tensor forward(const at::Tensor& x);

  bool fused;
  double eps;
  at::Tensor weight;
};
TORCH_MODULE(RmsNorm);

/// `rotation` is [2, length, head_dim / 2]: the cosines and sines of RoPE's angles.
struct LlamaAttentionImpl : torch::nn::Module {
  LlamaAttentionImpl(const LlamaConfig& config, bool fused);
  at::Tensor forward(const at::Tensor& x, const at::Tensor& rotation);

  LlamaConfig config;
  bool fused;
  Projection q_proj;
  Projection k_proj;
  Projection v_proj;
  Projection o_proj;
};
TORCH_MODULE(LlamaAttention);

struct LlamaMlpImpl : torch::nn::Module {
  LlamaMlpImpl(const LlamaConfig& config, bool fused);
  at::Tensor forward(const at::Tensor& x);

  bool fused;
  Projection gate_proj;
  Projection up_proj;
  Projection down_proj;
};
TORCH_MODULE(LlamaMlp);

struct LlamaBlockImpl : torch::nn::Module {
  LlamaBlockImpl(const LlamaConfig& config, bool fused);
  at::Tensor forward(const at::Tensor& x, const at::Tensor& rotation);

  LlamaAttention self_attn;
  LlamaMlp mlp;
  RmsNorm input_layernorm;
  RmsNorm post_attention_layernorm;
};
TORCH_MODULE(LlamaBlock);

/// Everything but the output head.
struct LlamaBackboneImpl : torch::nn::Module {
  LlamaBackboneImpl(const LlamaConfig& config, bool fused);
  at::Tensor forward(const at::Tensor& tokens);

  LlamaConfig config;
  bool fused;
  torch::nn::Embedding embed_tokens;
  torch::nn::ModuleList layers;
  RmsNorm norm;
  /// How forward() runs each block. Replace it to wrap the blocks, as in activation checkpointing.
  std::function<at::Tensor(LlamaBlock, const at::Tensor&, const at::Tensor&)> call_block;
};
TORCH_MODULE(LlamaBackbone);

struct LlamaImpl : torch::nn::Module {
  LlamaImpl(const LlamaConfig& config, bool fused);
  /// From [batch, length] token ids to what the head multiplies.
  at::Tensor backbone(const at::Tensor& tokens) { return model(tokens); }
  /// The head's weight, [vocab_size, hidden_size].
  const at::Tensor& head() const { return lm_head ? lm_head->weight : model->embed_tokens->weight; }

  LlamaBackbone model;
  /// Empty if the head is tied to the embedding.
  Projection lm_head = nullptr;
};
TORCH_MODULE(Llama);

}  // namespace transformer
