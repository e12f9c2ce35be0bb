#include "lockstep/examples/transformer/model/gpt2.h"

#include <cmath>
#include <cstddef>
#include <cstdint>
#include "lockstep/operators/fused.h"

namespace transformer {
namespace {

Projection projection(std::int64_t inputs, std::int64_t outputs, double weight_std) {
  return Projection(inputs, outputs, weight_std, ProjectionImpl::Order::kInputsFirst,
                    /*has_bias=*/true);
}

torch::nn::Embedding embedding(std::int64_t rows, const Gpt2Config& config) {
  return torch::nn::Embedding::from_pretrained(
      normal_matrix(rows, config.n_embd, config.initializer_range),
      torch::nn::EmbeddingFromPretrainedOptions().freeze(false));
}

torch::nn::LayerNorm layer_norm(const Gpt2Config& config) {
  return torch::nn::LayerNorm(
      torch::nn::LayerNormOptions({config.n_embd}).eps(config.layer_norm_epsilon));
}

// Each block adds two such projections to the residual stream, whose variance should not grow with
// the depth.
Projection residual_projection(std::int64_t inputs, const Gpt2Config& config) {
  const double additions = 2 * static_cast<double>(config.n_layer);
  return projection(inputs, config.n_embd, config.initializer_range / std::sqrt(additions));
}

std::int64_t mlp_width(const Gpt2Config& config) {
  return config.n_inner.value_or(4 * config.n_embd);
}

}  // namespace

Gpt2AttentionImpl::Gpt2AttentionImpl(const Gpt2Config& config)
    : config(config),
      c_attn(register_module(
          "c_attn", projection(config.n_embd, 3 * config.n_embd, config.initializer_range))),
      c_proj(register_module("c_proj", residual_projection(config.n_embd, config))) {
  TORCH_CHECK(config.n_head > 0 && config.n_embd % config.n_head == 0, "n_head (", config.n_head,
              ") must divide n_embd (", config.n_embd, ")");
}

at::Tensor Gpt2AttentionImpl::forward(const at::Tensor& x, const Packing& packing) {
  const auto by_head = [&](const at::Tensor& part) {
    return part.view({x.size(0), x.size(1), config.n_head, -1});
  };
  const auto qkv = c_attn(x).split(config.n_embd, /*dim=*/2);
  const at::Tensor heads =
      lockstep::causal_attention(by_head(qkv[0]), by_head(qkv[1]), by_head(qkv[2]),
                                 lockstep::AttentionOptions()
                                     .lengths(packing.lengths)
                                     .dropout(is_training() ? config.attn_pdrop : 0));
  return torch::dropout(c_proj(heads.flatten(2)), config.resid_pdrop, is_training());
}

Gpt2MlpImpl::Gpt2MlpImpl(const Gpt2Config& config)
    : config(config),
      c_fc(register_module("c_fc",
                           projection(config.n_embd, mlp_width(config), config.initializer_range))),
      c_proj(register_module("c_proj", residual_projection(mlp_width(config), config))) {}

at::Tensor Gpt2MlpImpl::forward(const at::Tensor& x) {
  return torch::dropout(c_proj(torch::gelu(c_fc(x), "tanh")), config.resid_pdrop, is_training());
}

Gpt2BlockImpl::Gpt2BlockImpl(const Gpt2Config& config)
    : ln_1(register_module("ln_1", layer_norm(config))),
      attn(register_module("attn", Gpt2Attention(config))),
      ln_2(register_module("ln_2", layer_norm(config))),
      mlp(register_module("mlp", Gpt2Mlp(config))) {}

at::Tensor Gpt2BlockImpl::forward(const at::Tensor& x, const Packing& packing) {
  const at::Tensor attended = x + attn(ln_1(x), packing);
  return attended + mlp(ln_2(attended));
}

Gpt2BackboneImpl::Gpt2BackboneImpl(const Gpt2Config& config)
    : config(config),
      wte(register_module("wte", embedding(config.vocab_size, config))),
      wpe(register_module("wpe", embedding(config.n_positions, config))),
      h(register_module("h", torch::nn::ModuleList())),
      ln_f(register_module("ln_f", layer_norm(config))),
      call_block([](Gpt2Block block, const at::Tensor& x, const Packing& packing) {
        return block(x, packing);
      }) {
  for (std::int64_t layer = 0; layer < config.n_layer; ++layer) h->push_back(Gpt2Block(config));
}

at::Tensor Gpt2BackboneImpl::embed(const at::Tensor& tokens, const Packing& packing) {
  TORCH_CHECK(tokens.dim() == 2 && tokens.size(1) <= config.n_positions,
              "expected [batch, length] tokens of length at most ", config.n_positions,
              ", but got ", tokens.sizes());
  const at::Tensor positions = packing.positions_of(tokens);
  return torch::dropout(wte(tokens) + wpe(positions), config.embd_pdrop, is_training());
}

at::Tensor Gpt2BackboneImpl::forward(const at::Tensor& tokens, const Packing& packing) {
  at::Tensor x = embed(tokens, packing);
  for (std::size_t layer = 0; layer < h->size(); ++layer) {
    x = call_block(h->ptr<Gpt2BlockImpl>(layer), x, packing);
  }
  return ln_f(x);
}

Gpt2Impl::Gpt2Impl(const Gpt2Config& config)
    : transformer(register_module("transformer", Gpt2Backbone(config))) {}

}  // namespace transformer
