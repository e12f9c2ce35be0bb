// Llama as an ordinary libtorch module, with the tensor names and shapes of transformers'
// LlamaForCausalLM. It knows nothing about sharding.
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
  explicit RmsNormImpl(const LlamaConfig& config);
  at::Tensor forward(const at::Tensor& x);

  double eps;
  at::Tensor weight;
};
TORCH_MODULE(RmsNorm);

/// `rotation` is [2, length, head_dim]: the cosines and sines of RoPE's angles.
struct LlamaAttentionImpl : torch::nn::Module {
  explicit LlamaAttentionImpl(const LlamaConfig& config);
  at::Tensor forward(const at::Tensor& x, const at::Tensor& rotation);

  LlamaConfig config;
  Projection q_proj;
  Projection k_proj;
  Projection v_proj;
  Projection o_proj;
};
TORCH_MODULE(LlamaAttention);

struct LlamaMlpImpl : torch::nn::Module {
  explicit LlamaMlpImpl(const LlamaConfig& config);
  at::Tensor forward(const at::Tensor& x);

  Projection gate_proj;
  Projection up_proj;
  Projection down_proj;
};
TORCH_MODULE(LlamaMlp);

struct LlamaBlockImpl : torch::nn::Module {
  explicit LlamaBlockImpl(const LlamaConfig& config);
  at::Tensor forward(const at::Tensor& x, const at::Tensor& rotation);

  LlamaAttention self_attn;
  LlamaMlp mlp;
  RmsNorm input_layernorm;
  RmsNorm post_attention_layernorm;
};
TORCH_MODULE(LlamaBlock);

/// Everything but the output head.
struct LlamaBackboneImpl : torch::nn::Module {
  explicit LlamaBackboneImpl(const LlamaConfig& config);
  at::Tensor forward(const at::Tensor& tokens);

  LlamaConfig config;
  torch::nn::Embedding embed_tokens;
  torch::nn::ModuleList layers;
  RmsNorm norm;
  /// How forward() runs each block. Replace it to wrap the blocks, as in activation checkpointing.
  std::function<at::Tensor(LlamaBlock, const at::Tensor&, const at::Tensor&)> call_block;
};
TORCH_MODULE(LlamaBackbone);

struct LlamaImpl : torch::nn::Module {
  explicit LlamaImpl(const LlamaConfig& config);
  /// Maps [batch, length] token ids to [batch, length, vocab_size] logits.
  at::Tensor forward(const at::Tensor& tokens);

  LlamaBackbone model;
  /// Empty if the head is tied to the embedding.
  Projection lm_head = nullptr;
};
TORCH_MODULE(Llama);

}  // namespace transformer
