#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <functional>
#include <utility>
#include <vector>

namespace lockstep {

using TensorsFunction = std::function<std::vector<at::Tensor>(const std::vector<at::Tensor>&)>;

/// Activation checkpointing. Returns `function(inputs)`, but keeps only the inputs, and calls it
/// again during backward, with the same random numbers and autocast settings. Not collective, and
/// it works without a sharded model too.
///
/// `function` is kept until then, so it must not capture anything shorter-lived by reference. Pass
/// in every activation that it uses; parameters it may simply use. Its side effects happen twice,
/// and gradients pass through it only in a plain backward(), not in autograd::grad.
std::vector<at::Tensor> recompute(TensorsFunction function, const std::vector<at::Tensor>& inputs);

namespace internal {

template <typename Function, std::size_t... kIndices>
TensorsFunction taking_a_list(Function function, std::index_sequence<kIndices...> /*indices*/) {
  return [function = std::move(function)](const std::vector<at::Tensor>& list) mutable {
    return std::vector<at::Tensor>{function(list[kIndices]...)};
  };
}

}  // namespace internal

/// The same, for a module or function that takes tensors and returns one: `recompute(block, x)`.
template <typename Function, typename... More>
at::Tensor recompute(Function function, const at::Tensor& input, const More&... more) {
  return recompute(
             internal::taking_a_list(std::move(function), std::index_sequence_for<int, More...>()),
             std::vector<at::Tensor>{input, more...})
      .front();
}

}  // namespace lockstep
