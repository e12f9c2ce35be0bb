#include "lockstep/operators/blockwise_attention.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/_softmax_backward_data.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/tanh_backward.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>
#include <torch/csrc/autograd/custom_function.h>
#include <algorithm>
#include <limits>
#include <utility>
#include <vector>

#include "lockstep/kernels/layer_kernels.h"
#include "lockstep/operators/common.h"

namespace lockstep::internal {
namespace {

namespace autograd = torch::autograd;

// Enough for efficient products, and on a GPU for few launches.
constexpr std::int64_t kCpuBlock = 128;
constexpr std::int64_t kCudaBlock = 1024;

// Some queries, and the keys from the first that any of them sees.
struct Block {
  std::int64_t first_key;
  std::int64_t begin;
  std::int64_t end;

  // [groups, queries of a group * tokens, size]
  at::Tensor queries_of(const at::Tensor& tensor, std::int64_t groups) const {
    return tensor.slice(0, begin, end).transpose(0, 1).reshape({groups, -1, tensor.size(2)});
  }
  void put_queries(const at::Tensor& tensor, const at::Tensor& grouped) const {
    tensor.slice(0, begin, end)
        .transpose(0, 1)
        .copy_(grouped.view({tensor.size(1), end - begin, -1}));
  }
  // [groups, tokens, size]
  at::Tensor keys_of(const at::Tensor& tensor) const {
    return tensor.slice(0, first_key, end).transpose(0, 1);
  }
};

class Blocks {
 public:
  Blocks(at::Tensor query, at::Tensor key, const AttentionSettings& settings)
      : query_(std::move(query)), key_(std::move(key)), settings_(settings) {
    std::vector<std::int64_t> first_keys;
    for (const std::int64_t length : settings.lengths) {
      const auto start = std::ssize(first_keys);
      for (std::int64_t i = 0; i < length; ++i)
        first_keys.push_back(start + std::max<std::int64_t>(i + 1 - settings.window, 0));
    }
    const std::int64_t size = query_.is_cpu() ? kCpuBlock : kCudaBlock;
    for (std::int64_t begin = 0; begin < query_.size(0); begin += size) {
      all_.push_back({first_keys[begin], begin, std::min(begin + size, query_.size(0))});
    }
    first_keys_ = upload(first_keys, query_.options().dtype(at::kLong)).unsqueeze(1);
    tokens_ = at::arange(query_.size(0), first_keys_.options());
  }

  const std::vector<Block>& all() const { return all_; }

  // The softmax, in at least float, and with a soft cap the tanh that went into it.
  std::pair<at::Tensor, at::Tensor> weights_of(const Block& block) const {
    at::Tensor scores = block.queries_of(query_, key_.size(1))
                            .bmm(block.keys_of(key_).mT())
                            .to(kernels::wide_dtype(query_.scalar_type()));
    at::Tensor capped;
    if (settings_.soft_cap > 0) {
      capped = scores.mul_(settings_.scale / settings_.soft_cap).tanh_();
      scores = capped * settings_.soft_cap;
    } else {
      scores.mul_(settings_.scale);
    }
    const at::Tensor keys = tokens_.slice(0, block.first_key, block.end);
    const at::Tensor is_hidden =
        keys.gt(tokens_.slice(0, block.begin, block.end).unsqueeze(1))
            .logical_or_(keys.lt(first_keys_.slice(0, block.begin, block.end)));
    scores.view({-1, is_hidden.size(0), is_hidden.size(1)})
        .masked_fill_(is_hidden, -std::numeric_limits<double>::infinity());
    return {scores.softmax(-1), capped};
  }

  at::Tensor dropped(const at::Tensor& weights, const at::Tensor& is_kept) const {
    return is_kept.defined() ? weights.mul(is_kept).div_(1 - settings_.dropout) : weights;
  }

 private:
  at::Tensor query_;
  at::Tensor key_;
  AttentionSettings settings_;
  std::vector<Block> all_;
  at::Tensor first_keys_;
  at::Tensor tokens_;
};

struct Blockwise : autograd::Function<Blockwise> {
  static at::Tensor forward(autograd::AutogradContext* context, const at::Tensor& query,
                            const at::Tensor& key, const at::Tensor& value,
                            const AttentionSettings* settings) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const Blocks blocks(query, key, *settings);
    at::Tensor out = at::empty(query.sizes(), query.options());
    autograd::variable_list saved{query, key, value};
    for (const Block& block : blocks.all()) {
      const at::Tensor weights = blocks.weights_of(block).first;
      const at::Tensor& is_kept = saved.emplace_back(
          settings->dropout > 0
              ? at::empty_like(weights, at::kBool).bernoulli_(1 - settings->dropout)
              : at::Tensor());
      block.put_queries(
          out, blocks.dropped(weights, is_kept).to(value.dtype()).bmm(block.keys_of(value)));
    }
    context->save_for_backward(saved);
    context->saved_data = {{"lengths", settings->lengths},
                           {"window", settings->window},
                           {"scale", settings->scale},
                           {"soft_cap", settings->soft_cap},
                           {"dropout", settings->dropout}};
    return out;
  }

  static autograd::variable_list backward(autograd::AutogradContext* context,
                                          const autograd::variable_list& gradients) {
    const autograd::variable_list saved = context->get_saved_variables();
    Requirements("causal_attention").first_derivative();
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    auto& kept = context->saved_data;
    const std::vector<std::int64_t> lengths = kept["lengths"].toIntVector();
    const AttentionSettings settings{lengths, kept["window"].toInt(), kept["scale"].toDouble(),
                                     kept["soft_cap"].toDouble(), kept["dropout"].toDouble()};
    const at::Tensor& query = saved[0];
    const at::Tensor& key = saved[1];
    const at::Tensor& value = saved[2];
    const at::ScalarType dtype = query.scalar_type();
    const at::ScalarType wide = kernels::wide_dtype(dtype);
    const at::Tensor to_query = at::empty(query.sizes(), query.options());
    const at::Tensor to_key = at::zeros(key.sizes(), key.options().dtype(wide));
    const at::Tensor to_value = at::zeros(key.sizes(), to_key.options());
    const Blocks blocks(query, key, settings);
    auto is_kept = saved.begin() + 3;
    for (const Block& block : blocks.all()) {
      const auto [weights, capped] = blocks.weights_of(block);
      const at::Tensor to_out = block.queries_of(gradients[0], key.size(1));
      block.keys_of(to_value).add_(blocks.dropped(weights, *is_kept).to(dtype).mT().bmm(to_out));
      const at::Tensor to_weights =
          blocks.dropped(to_out.bmm(block.keys_of(value).mT()).to(wide), *is_kept++);
      at::Tensor to_scores = at::_softmax_backward_data(to_weights, weights, -1, wide);
      if (capped.defined()) to_scores = at::tanh_backward(to_scores, capped);
      to_scores = to_scores.mul_(settings.scale).to(dtype);
      block.put_queries(to_query, to_scores.bmm(block.keys_of(key)));
      block.keys_of(to_key).add_(to_scores.mT().bmm(block.queries_of(query, key.size(1))));
    }
    return {to_query, to_key.to(dtype), to_value.to(dtype), {}};
  }
};

}  // namespace

at::Tensor upload(at::IntArrayRef numbers, const at::TensorOptions& options) {
  const at::Tensor on_host = at::tensor(numbers, at::kLong).to(options.dtype());
  return options.device().is_cpu()
             ? on_host
             : on_host.pin_memory().to(options.device(), /*non_blocking=*/true);
}

at::Tensor blockwise_attention(const at::Tensor& query, const at::Tensor& key,
                               const at::Tensor& value, const AttentionSettings& settings) {
  return Blockwise::apply(query, key, value, &settings);
}

}  // namespace lockstep::internal
