// Chooses among libtorch's fused kernels, and falls back on blocks.
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/_flash_attention_forward.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <torch/library.h>
#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <vector>

#include "lockstep/operators/blockwise_attention.h"
#include "lockstep/operators/common.h"
#include "lockstep/operators/fused.h"

namespace lockstep {
namespace internal {
namespace {

const Requirements kRequire("causal_attention");

// Each row is one sequence.
at::Tensor attend_to_rows(const at::Tensor& query, at::Tensor key, at::Tensor value,
                          const AttentionSettings& settings) {
  const std::int64_t group = query.size(2) / key.size(2);
  // CUDA's fused attention takes groups of queries only in half precision.
  if (group > 1 && query.is_cuda() && !at::isReducedFloatingType(query.scalar_type())) {
    key = key.repeat_interleave(group, /*dim=*/2);
    value = value.repeat_interleave(group, /*dim=*/2);
  }
  return at::scaled_dot_product_attention(query.transpose(1, 2), key.transpose(1, 2),
                                          value.transpose(1, 2), /*attn_mask=*/std::nullopt,
                                          settings.dropout, /*is_causal=*/true, settings.scale,
                                          /*enable_gqa=*/key.size(2) < query.size(2))
      .transpose(1, 2);
}

// The next two take [tokens, heads, size].
at::Tensor attend_one_by_one(const at::Tensor& query, const at::Tensor& key,
                             const at::Tensor& value, const AttentionSettings& settings) {
  const auto sequences_of = [&](const at::Tensor& tensor) {
    return tensor.unsqueeze(0).split_with_sizes(settings.lengths, 1);
  };
  std::vector<at::Tensor> heads = sequences_of(query);
  const std::vector<at::Tensor> keys = sequences_of(key);
  const std::vector<at::Tensor> values = sequences_of(value);
  for (std::size_t i = 0; i < heads.size(); ++i)
    heads[i] = attend_to_rows(heads[i], keys[i], values[i], settings);
  return at::cat(heads, 1).squeeze(0);
}

at::Tensor attend_with_flash(const at::Tensor& query, const at::Tensor& key,
                             const at::Tensor& value, const AttentionSettings& settings) {
  std::vector<std::int64_t> starts{0};
  std::partial_sum(settings.lengths.begin(), settings.lengths.end(), std::back_inserter(starts));
  const at::Tensor on_device = upload(starts, query.options().dtype(at::kInt));
  const std::int64_t longest = std::ranges::max(settings.lengths);
  const bool has_window = settings.window < longest;
  return std::get<0>(at::_flash_attention_forward(
      query.contiguous(), key.contiguous(), value.contiguous(), on_device, on_device, longest,
      longest, settings.dropout, /*is_causal=*/true, /*return_debug_mask=*/false, settings.scale,
      has_window ? std::optional(settings.window - 1) : std::nullopt,
      has_window ? std::optional<std::int64_t>(0) : std::nullopt));
}

bool has_flash_kernel(const at::Tensor& query, double dropout) {
  const std::int64_t size = query.size(-1);
  // What every GPU that has the kernel can do in backward too.
  const bool size_fits = size % 8 == 0 && (size <= 192 || (size == 256 && dropout == 0));
  // The hook asks for compute capability 8, and needs none of CUDA's headers.
  return query.is_cuda() && at::isReducedFloatingType(query.scalar_type()) && size_fits &&
         at::detail::getCUDAHooks().supportsBFloat16ConvolutionWithCuDNNv8();
}

at::Tensor attend(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                  at::IntArrayRef lengths, std::int64_t window, double scale, double soft_cap,
                  double dropout) {
  kRequire(key.dtype() == query.dtype() && value.dtype() == query.dtype(), "one dtype, not ",
           query.dtype(), ", ", key.dtype(), " and ", value.dtype());
  if (query.numel() == 0) return query.add(key.sum()).add(value.sum());
  const AttentionSettings settings{lengths, window, scale, soft_cap, dropout};
  const bool is_plain = soft_cap == 0 && window >= std::ranges::max(lengths);
  if (is_plain && std::ranges::count(lengths, query.size(1)) == query.size(0))
    return attend_to_rows(query, key, value, settings);
  auto* method = is_plain ? attend_one_by_one : blockwise_attention;
  if (soft_cap == 0 && has_flash_kernel(query, dropout)) method = attend_with_flash;
  return method(query.flatten(0, 1), key.flatten(0, 1), value.flatten(0, 1), settings)
      .view(query.sizes());
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(lockstep, library) {
  library.def(
      "causal_attention(Tensor query, Tensor key, Tensor value, int[] lengths, int window, float "
      "scale, float soft_cap, float dropout) -> Tensor",
      attend);
}

}  // namespace internal

at::Tensor causal_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                            const AttentionOptions& options) {
  const internal::Requirements& require = internal::kRequire;
  require.floating({{"query", query}, {"key", key}, {"value", value}});
  require(
      query.dim() == 4 && key.dim() == 4 && value.sizes() == key.sizes() &&
          key.sizes().slice(0, 2) == query.sizes().slice(0, 2) && key.size(3) == query.size(3) &&
          key.size(2) > 0 && query.size(2) % key.size(2) == 0,
      "[batch, length, heads, size], with keys and values whose heads divide the queries', not ",
      query.sizes(), ", ", key.sizes(), " and ", value.sizes());
  std::vector<std::int64_t> lengths = options.lengths();
  std::int64_t left = lengths.empty() ? 0 : query.size(0) * query.size(1);
  for (const std::int64_t length : lengths) {
    require(length > 0 && length <= left, "positive lengths that add up to the rows' tokens");
    left -= length;
  }
  require(left == 0, "positive lengths that add up to the rows' tokens");
  if (lengths.empty()) lengths.assign(query.size(0), query.size(1));
  const std::int64_t window = options.window().value_or(std::numeric_limits<std::int64_t>::max());
  require(window > 0, "a positive window, not ", window);
  const double scale = options.scale().value_or(
      1 / std::sqrt(static_cast<double>(std::max<std::int64_t>(query.size(3), 1))));
  require(std::isfinite(scale) && scale > 0, "a positive scale, not ", scale);
  const double soft_cap = options.soft_cap().value_or(0);
  require(!options.soft_cap() || (std::isfinite(soft_cap) && soft_cap > 0),
          "a positive soft_cap, not ", soft_cap);
  require(options.dropout() >= 0 && options.dropout() < 1, "a dropout from 0 to below 1, not ",
          options.dropout());
  return internal::dispatch<internal::attend>("lockstep::causal_attention", query, key, value,
                                              at::IntArrayRef(lengths), window, scale, soft_cap,
                                              options.dropout());
}

}  // namespace lockstep
