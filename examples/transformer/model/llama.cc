#include "lockstep/examples/transformer/model/llama.h"

#include <cstddef>
#include <numbers>
#include <optional>

#include "lockstep/operators/fused.h"

namespace transformer {
namespace {

Projection projection(std::int64_t inputs, std::int64_t outputs, const LlamaConfig& config,
                      bool has_bias) {
  return Projection(inputs, outputs, config.initializer_range, ProjectionImpl::Order::kOutputsFirst,
                    has_bias);
}

Projection to_heads(std::int64_t heads, const LlamaConfig& config) {
  return projection(config.hidden_size, heads * config.head_dim, config, config.attention_bias);
}

torch::nn::Embedding embedding(const LlamaConfig& config) {
  const at::Tensor rows =
      normal_matrix(config.vocab_size, config.hidden_size, config.initializer_range);
  if (config.pad_token_id) rows[*config.pad_token_id].zero_();
  return torch::nn::Embedding::from_pretrained(
      rows,
      torch::nn::EmbeddingFromPretrainedOptions().freeze(false).padding_idx(config.pad_token_id));
}

// In radians per position. They are in float whatever the model's dtype, as in transformers.
at::Tensor rope_frequencies(const LlamaConfig& config, c10::Device device) {
  const at::Tensor exponents =
      torch::arange(0, config.head_dim, 2, at::device(device).dtype(at::kFloat)) / config.head_dim;
  const at::Tensor frequencies = torch::pow(config.rope_theta, exponents).reciprocal();
  const RopeScaling& scaling = config.rope_scaling;
  if (!scaling.original_positions) return frequencies / scaling.factor;
  const at::Tensor turns =
      frequencies * (static_cast<double>(*scaling.original_positions) / (2 * std::numbers::pi));
  const at::Tensor kept =
      (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor);
  return torch::lerp(frequencies / scaling.factor, frequencies, kept.clamp(0, 1));
}

// `heads` is [batch, length, heads, head_dim]. Element i is paired with element i + head_dim / 2.
at::Tensor rotate(const at::Tensor& heads, const at::Tensor& rotation, bool fused) {
  if (fused) return lockstep::rope(heads, rotation[0], rotation[1]);
  const auto halves = heads.chunk(2, -1);
  const at::Tensor cos = rotation[0].unsqueeze(1);
  const at::Tensor sin = rotation[1].unsqueeze(1);
  return torch::cat({(halves[0] * cos) - (halves[1] * sin), (halves[1] * cos) + (halves[0] * sin)},
                    -1);
}

}  // namespace

RmsNormImpl::RmsNormImpl(const LlamaConfig& config, bool fused)
    : fused(fused),
      eps(config.rms_norm_eps),
      weight(register_parameter("weight", torch::ones({config.hidden_size}))) {}

at::Tensor RmsNormImpl::forward(const at::Tensor& x) {
  if (fused) return lockstep::rms_norm(x, weight, eps);
  const at::Tensor wide = x.to(c10::promoteTypes(x.scalar_type(), at::kFloat));
  return weight * (wide * (wide.square().mean(-1, /*keepdim=*/true) + eps).rsqrt()).to(x.dtype());
}

LlamaAttentionImpl::LlamaAttentionImpl(const LlamaConfig& config, bool fused)
    : config(config),
      fused(fused),
      q_proj(register_module("q_proj", to_heads(config.num_attention_heads, config))),
      k_proj(register_module("k_proj", to_heads(config.num_key_value_heads, config))),
      v_proj(register_module("v_proj", to_heads(config.num_key_value_heads, config))),
      o_proj(register_module(
          "o_proj", projection(config.num_attention_heads * config.head_dim, config.hidden_size,
                               config, config.attention_bias))) {}

at::Tensor LlamaAttentionImpl::forward(const at::Tensor& x, const at::Tensor& rotation) {
  const auto by_head = [&](const at::Tensor& part) {
    return part.view({x.size(0), x.size(1), -1, config.head_dim});
  };
  const at::Tensor queries = rotate(by_head(q_proj(x)), rotation, fused);
  at::Tensor keys = rotate(by_head(k_proj(x)), rotation, fused);
  at::Tensor values = by_head(v_proj(x));
  const std::int64_t group = config.num_attention_heads / config.num_key_value_heads;
  // CUDA's fused attention takes groups of queries only in half precision.
  if (group > 1 && x.is_cuda() && !at::isReducedFloatingType(queries.scalar_type())) {
    keys = keys.repeat_interleave(group, /*dim=*/2);
    values = values.repeat_interleave(group, /*dim=*/2);
  }
  const at::Tensor heads = torch::scaled_dot_product_attention(
      queries.transpose(1, 2), keys.transpose(1, 2), values.transpose(1, 2),
      /*attn_mask=*/std::nullopt, is_training() ? config.attention_dropout : 0, /*is_causal=*/true,
      /*scale=*/std::nullopt, /*enable_gqa=*/keys.size(2) < queries.size(2));
  return o_proj(heads.transpose(1, 2).flatten(2));
}

LlamaMlpImpl::LlamaMlpImpl(const LlamaConfig& config, bool fused)
    : fused(fused),
      gate_proj(register_module(
          "gate_proj",
          projection(config.hidden_size, config.intermediate_size, config, config.mlp_bias))),
      up_proj(register_module("up_proj", projection(config.hidden_size, config.intermediate_size,
                                                    config, config.mlp_bias))),
      down_proj(register_module(
          "down_proj",
          projection(config.intermediate_size, config.hidden_size, config, config.mlp_bias))) {}

at::Tensor LlamaMlpImpl::forward(const at::Tensor& x) {
  const at::Tensor gate = gate_proj(x);
  const at::Tensor up = up_proj(x);
  return down_proj(fused ? lockstep::swiglu(gate, up) : torch::silu(gate) * up);
}

LlamaBlockImpl::LlamaBlockImpl(const LlamaConfig& config, bool fused)
    : self_attn(register_module("self_attn", LlamaAttention(config, fused))),
      mlp(register_module("mlp", LlamaMlp(config, fused))),
      input_layernorm(register_module("input_layernorm", RmsNorm(config, fused))),
      post_attention_layernorm(
          register_module("post_attention_layernorm", RmsNorm(config, fused))) {}

at::Tensor LlamaBlockImpl::forward(const at::Tensor& x, const at::Tensor& rotation) {
  const at::Tensor attended = x + self_attn(input_layernorm(x), rotation);
  return attended + mlp(post_attention_layernorm(attended));
}

LlamaBackboneImpl::LlamaBackboneImpl(const LlamaConfig& config, bool fused)
    : config(config),
      fused(fused),
      embed_tokens(register_module("embed_tokens", embedding(config))),
      layers(register_module("layers", torch::nn::ModuleList())),
      norm(register_module("norm", RmsNorm(config, fused))),
      call_block([](LlamaBlock block, const at::Tensor& x, const at::Tensor& rotation) {
        return block(x, rotation);
      }) {
  for (std::int64_t layer = 0; layer < config.num_hidden_layers; ++layer) {
    layers->push_back(LlamaBlock(config, fused));
  }
}

at::Tensor LlamaBackboneImpl::forward(const at::Tensor& tokens) {
  at::Tensor x = embed_tokens(tokens);
  const at::Tensor frequencies = rope_frequencies(config, tokens.device());
  const at::Tensor angles =
      torch::outer(torch::arange(tokens.size(1), frequencies.options()), frequencies);
  at::Tensor rotation = torch::stack({angles.cos(), angles.sin()});
  if (!fused) rotation = rotation.to(x.dtype());
  for (std::size_t layer = 0; layer < layers->size(); ++layer) {
    x = call_block(layers->ptr<LlamaBlockImpl>(layer), x, rotation);
  }
  return norm(x);
}

LlamaImpl::LlamaImpl(const LlamaConfig& config, bool fused)
    : model(register_module("model", LlamaBackbone(config, fused))) {
  if (config.tie_word_embeddings) return;
  lm_head = register_module(
      "lm_head", projection(config.hidden_size, config.vocab_size, config, /*has_bias=*/false));
}

}  // namespace transformer
