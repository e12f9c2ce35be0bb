// Llama and its relatives as an ordinary libtorch module, with the tensor names and shapes that
// transformers gives them. It knows nothing about sharding. With `fused` it uses Lockstep's
// operators.
#pragma once

#include <torch/nn/module.h>
#include <torch/nn/modules/container/modulelist.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/pimpl.h>

#include <cstdint>
#include <functional>

#include <vector>
#include "lockstep/examples/transformer/model/mixture.h"
#include "lockstep/examples/transformer/model/packing.h"
#include "lockstep/examples/transformer/model/projection.h"
#include "lockstep/tools/transformer/llama_config.h"  // IWYU pragma: export

namespace transformer {

struct RmsNormImpl : torch::nn::Module {
  RmsNormImpl(std::int64_t width, const LlamaConfig& config, bool fused);
  at::Tensor forward(const at::Tensor& x);

  bool fused;
  bool adds_one;  ///< To its weight.
  double eps;
  at::Tensor weight;
};
TORCH_MODULE(RmsNorm);

/// Where a layer's tokens stand.
struct Positions {
  at::Tensor rotation;                ///< As rotation_for() gives it.
  std::vector<std::int64_t> lengths;  ///< As in Packing.
  std::optional<std::int64_t> window;
  at::Tensor is_real;  ///< As in Packing.
};

struct LlamaAttentionImpl : torch::nn::Module {
  LlamaAttentionImpl(const LlamaConfig& config, bool fused);
  at::Tensor forward(const at::Tensor& x, const Positions& positions);

  LlamaConfig config;
  bool fused;
  Projection q_proj;
  Projection k_proj;
  Projection v_proj;
  Projection o_proj;
  /// Empty, unless the family normalises heads.
  RmsNorm q_norm = nullptr;
  RmsNorm k_norm = nullptr;
};
TORCH_MODULE(LlamaAttention);

struct LlamaMlpImpl : torch::nn::Module {
  LlamaMlpImpl(const LlamaConfig& config, bool fused);
  at::Tensor forward(const at::Tensor& x);

  bool fused;
  bool uses_gelu;
  Projection gate_proj;
  Projection up_proj;
  Projection down_proj;
};
TORCH_MODULE(LlamaMlp);

struct LlamaBlockImpl : torch::nn::Module {
  LlamaBlockImpl(const LlamaConfig& config, bool fused, bool mixes);
  Routed forward(const at::Tensor& x, const Positions& positions);

  LlamaAttention self_attn;
  /// It has one of these two.
  LlamaMlp mlp = nullptr;
  Mixture mixture = nullptr;
  RmsNorm input_layernorm = nullptr;
  RmsNorm post_attention_layernorm = nullptr;
  /// Gemma's. With these, the one above is of attention's result, and not of the MLP's input.
  RmsNorm pre_feedforward_layernorm = nullptr;
  RmsNorm post_feedforward_layernorm = nullptr;
};
TORCH_MODULE(LlamaBlock);

/// Everything but the output head.
struct LlamaBackboneImpl : torch::nn::Module {
  LlamaBackboneImpl(const LlamaConfig& config, bool fused);
  Routed forward(const at::Tensor& tokens, const Packing& packing);

  /// What goes from block to block.
  struct Carried {
    at::Tensor x;
    at::Tensor rotation;
    at::Tensor sliding_rotation;  ///< For the layers that slide, if they have their own.
    at::Tensor usage{};           ///< Of the routers so far.
  };
  /// The steps of forward(), before the last norm.
  Carried embed(const at::Tensor& tokens, const Packing& packing);
  Carried run_block(std::int64_t layer, Carried carried, const Packing& packing);

  LlamaConfig config;
  bool fused;
  torch::nn::Embedding embed_tokens;
  torch::nn::ModuleList layers;
  RmsNorm norm;
  /// How forward() runs each block. Replace it to wrap the blocks, as in activation checkpointing.
  std::function<Routed(LlamaBlock, const at::Tensor&, const Positions&)> call_block;
};
TORCH_MODULE(LlamaBackbone);

struct LlamaImpl : torch::nn::Module {
  LlamaImpl(const LlamaConfig& config, bool fused);
  /// From [batch, length] token ids to what the head multiplies.
  Routed backbone(const at::Tensor& tokens, const Packing& packing) {
    return model(tokens, packing);
  }
  /// The head's weight, [vocab_size, hidden_size].
  const at::Tensor& head() const { return lm_head ? lm_head->weight : model->embed_tokens->weight; }

  LlamaBackbone model;
  /// Empty if the head is tied to the embedding.
  Projection lm_head = nullptr;
};
TORCH_MODULE(Llama);

}  // namespace transformer
