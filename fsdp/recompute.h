#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <functional>
#include <utility>
#include <vector>

namespace lockstep {

namespace internal {

using TensorsFunction = std::function<std::vector<at::Tensor>(const std::vector<at::Tensor>&)>;

std::vector<at::Tensor> recompute_list(TensorsFunction function,
                                       const std::vector<at::Tensor>& inputs);

template <typename Function, std::size_t... kIndices>
TensorsFunction taking_a_list(Function function, std::index_sequence<kIndices...> /*indices*/) {
  return [function = std::move(function)](const std::vector<at::Tensor>& list) mutable {
    return std::vector<at::Tensor>{function(list[kIndices]...)};
  };
}

}  // namespace internal

/// Activation checkpointing. Returns `function(inputs)`, a vector of tensors, but keeps only the
/// inputs, and calls it again during backward, with the same random numbers and autocast settings.
/// Not collective, and it works without a sharded model too.
///
/// `function` is kept until then, so it must not capture anything shorter-lived by reference. Pass
/// in every activation that it uses; parameters it may simply use. What it writes to tensors in
/// place, such as BatchNorm's statistics, changes once, but it must not change an input. Its C++
/// statements do run twice. Gradients pass through it only in a plain backward(), not in
/// autograd::grad or with create_graph.
template <typename Function>  // Asking whether a ModuleHolder is a std::function does not compile.
std::vector<at::Tensor> recompute(Function function, const std::vector<at::Tensor>& inputs) {
  return internal::recompute_list(std::move(function), inputs);
}

/// The same, for a module or function that takes tensors and returns one: `recompute(block, x)`.
template <typename Function, typename... More>
at::Tensor recompute(Function function, const at::Tensor& input, const More&... more) {
  return internal::recompute_list(
             internal::taking_a_list(std::move(function), std::index_sequence_for<int, More...>()),
             std::vector<at::Tensor>{input, more...})
      .front();
}

}  // namespace lockstep
