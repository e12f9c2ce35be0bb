#include "lockstep/examples/transformer/model/llama.h"

#include <optional>

#include <cmath>
#include "lockstep/examples/transformer/model/rotation.h"
#include "lockstep/operators/fused.h"

namespace transformer {
namespace {

Projection projection(std::int64_t inputs, std::int64_t outputs, const LlamaConfig& config,
                      bool has_bias) {
  return Projection(inputs, outputs, config.initializer_range, ProjectionImpl::Order::kOutputsFirst,
                    has_bias);
}

Projection to_heads(std::int64_t heads, const LlamaConfig& config) {
  return projection(config.hidden_size, heads * config.head_dim, config, config.qkv_bias);
}

torch::nn::Embedding embedding(const LlamaConfig& config) {
  const at::Tensor rows =
      normal_matrix(config.vocab_size, config.hidden_size, config.initializer_range);
  if (config.pad_token_id) rows[*config.pad_token_id].zero_();
  return torch::nn::Embedding::from_pretrained(
      rows,
      torch::nn::EmbeddingFromPretrainedOptions().freeze(false).padding_idx(config.pad_token_id));
}

RmsNorm norm_of_width(const LlamaConfig& config, bool fused) {
  return RmsNorm(config.hidden_size, config, fused);
}

}  // namespace

RmsNormImpl::RmsNormImpl(std::int64_t width, const LlamaConfig& config, bool fused)
    : fused(fused),
      adds_one(config.is_gemma),
      eps(config.rms_norm_eps),
      weight(
          register_parameter("weight", adds_one ? torch::zeros({width}) : torch::ones({width}))) {}

at::Tensor RmsNormImpl::forward(const at::Tensor& x) {
  const at::ScalarType dtype = c10::promoteTypes(x.scalar_type(), at::kFloat);
  const at::Tensor gain = adds_one ? weight.to(dtype) + 1 : weight;
  if (fused) return lockstep::rms_norm(x, gain, eps);
  const at::Tensor wide = x.to(dtype);
  const at::Tensor normed = wide * (wide.square().mean(-1, /*keepdim=*/true) + eps).rsqrt();
  return adds_one ? (gain * normed).to(x.dtype()) : gain * normed.to(x.dtype());
}

LlamaAttentionImpl::LlamaAttentionImpl(const LlamaConfig& config, bool fused)
    : config(config),
      fused(fused),
      q_proj(register_module("q_proj", to_heads(config.num_attention_heads, config))),
      k_proj(register_module("k_proj", to_heads(config.num_key_value_heads, config))),
      v_proj(register_module("v_proj", to_heads(config.num_key_value_heads, config))),
      o_proj(
          register_module("o_proj", projection(config.num_attention_heads * config.head_dim,
                                               config.hidden_size, config, config.output_bias))) {
  if (!config.normalises_heads) return;
  q_norm = register_module("q_norm", RmsNorm(config.head_dim, config, fused));
  k_norm = register_module("k_norm", RmsNorm(config.head_dim, config, fused));
}

at::Tensor LlamaAttentionImpl::forward(const at::Tensor& x, const Positions& positions) {
  const auto by_head = [&](const at::Tensor& part) {
    return part.view({x.size(0), x.size(1), -1, config.head_dim});
  };
  const auto placed = [&](const at::Tensor& part, RmsNorm& norm) {
    return rotate(norm ? norm(by_head(part)) : by_head(part), positions.rotation, fused);
  };
  const at::Tensor queries = placed(q_proj(x), q_norm);
  const at::Tensor keys = placed(k_proj(x), k_norm);
  lockstep::AttentionOptions options;
  options.lengths(positions.lengths)
      .window(positions.window)
      .soft_cap(config.attn_logit_softcapping)
      .dropout(is_training() ? config.attention_dropout : 0);
  if (config.query_pre_attn_scalar) options.scale(1 / std::sqrt(*config.query_pre_attn_scalar));
  return o_proj(lockstep::causal_attention(queries, keys, by_head(v_proj(x)), options).flatten(2));
}

LlamaMlpImpl::LlamaMlpImpl(const LlamaConfig& config, bool fused)
    : fused(fused),
      uses_gelu(config.is_gemma),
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
  if (uses_gelu)
    return down_proj(fused ? lockstep::geglu(gate, up, "tanh") : torch::gelu(gate, "tanh") * up);
  return down_proj(fused ? lockstep::swiglu(gate, up) : torch::silu(gate) * up);
}

LlamaBlockImpl::LlamaBlockImpl(const LlamaConfig& config, bool fused, bool mixes)
    : self_attn(register_module("self_attn", LlamaAttention(config, fused))) {
  if (mixes) {
    mixture = register_module(config.mixture->has_mixtral_names ? "block_sparse_moe" : "mlp",
                              Mixture(config, fused));
  } else {
    mlp = register_module("mlp", LlamaMlp(config, fused));
  }
  input_layernorm = register_module("input_layernorm", norm_of_width(config, fused));
  post_attention_layernorm =
      register_module("post_attention_layernorm", norm_of_width(config, fused));
  if (!config.is_gemma) return;
  pre_feedforward_layernorm =
      register_module("pre_feedforward_layernorm", norm_of_width(config, fused));
  post_feedforward_layernorm =
      register_module("post_feedforward_layernorm", norm_of_width(config, fused));
}

Routed LlamaBlockImpl::forward(const at::Tensor& x, const Positions& positions) {
  const at::Tensor attention = self_attn(input_layernorm(x), positions);
  if (pre_feedforward_layernorm) {
    const at::Tensor attended = x + post_attention_layernorm(attention);
    return {attended + post_feedforward_layernorm(mlp(pre_feedforward_layernorm(attended)))};
  }
  const at::Tensor attended = x + attention;
  if (mlp) return {attended + mlp(post_attention_layernorm(attended))};
  const auto [mixed, usage] = mixture(post_attention_layernorm(attended), positions.is_real);
  return {attended + mixed, usage};
}

LlamaBackboneImpl::LlamaBackboneImpl(const LlamaConfig& config, bool fused)
    : config(config),
      fused(fused),
      embed_tokens(register_module("embed_tokens", embedding(config))),
      layers(register_module("layers", torch::nn::ModuleList())),
      norm(register_module("norm", norm_of_width(config, fused))),
      call_block([](LlamaBlock block, const at::Tensor& x, const Positions& positions) {
        return block(x, positions);
      }) {
  for (std::int64_t layer = 0; layer < config.num_hidden_layers; ++layer) {
    layers->push_back(LlamaBlock(config, fused, config.layer_mixes(layer)));
  }
}

LlamaBackboneImpl::Carried LlamaBackboneImpl::embed(const at::Tensor& tokens,
                                                    const Packing& packing) {
  at::Tensor x = embed_tokens(tokens);
  if (config.is_gemma) {
    // Gemma rounds the factor to the dtype.
    x = x * at::scalar_tensor(std::sqrt(static_cast<float>(config.hidden_size)), x.dtype());
  }
  const auto rotation = [&, positions = packing.positions_of(tokens)](const RopeConfig& rope) {
    const at::Tensor in_float = rotation_for(positions, rope, config.head_dim);
    return fused ? in_float : in_float.to(x.dtype());
  };
  return {x, rotation(config.rope),
          config.sliding_rope ? rotation(*config.sliding_rope) : at::Tensor()};
}

LlamaBackboneImpl::Carried LlamaBackboneImpl::run_block(std::int64_t layer, Carried carried,
                                                        const Packing& packing) {
  const bool slides = config.layer_slides(layer);
  const auto [x, usage] =
      call_block(layers->ptr<LlamaBlockImpl>(layer), carried.x,
                 {slides && config.sliding_rope ? carried.sliding_rotation : carried.rotation,
                  packing.lengths, slides ? config.sliding_window : std::nullopt, packing.is_real});
  carried.x = x;
  if (usage.defined())
    carried.usage = carried.usage.defined() ? torch::cat({carried.usage, usage}) : usage;
  return carried;
}

Routed LlamaBackboneImpl::forward(const at::Tensor& tokens, const Packing& packing) {
  Carried carried = embed(tokens, packing);
  for (std::int64_t layer = 0; layer < config.num_hidden_layers; ++layer)
    carried = run_block(layer, carried, packing);
  return {norm(carried.x), carried.usage};
}

LlamaImpl::LlamaImpl(const LlamaConfig& config, bool fused)
    : model(register_module("model", LlamaBackbone(config, fused))) {
  if (config.tie_word_embeddings) return;
  lm_head = register_module(
      "lm_head", projection(config.hidden_size, config.vocab_size, config, /*has_bias=*/false));
}

}  // namespace transformer
