#pragma once

#include <ATen/core/Tensor.h>

#include <torch/arg.h>
#include <cstddef>
#include <functional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

namespace lockstep {

struct RecomputeOptions {
  /// Operators whose results are kept, so that they do not run again:
  /// `keep({"scaled_dot_product_attention"})`. Name those that the function itself calls, as the
  /// dispatcher does; "aten::" may be left out. A name that it does not know is refused.
  TORCH_ARG(std::vector<std::string>, keep);
};

namespace internal {

using TensorsFunction = std::function<std::vector<at::Tensor>(const std::vector<at::Tensor>&)>;

std::vector<at::Tensor> recompute_list(const RecomputeOptions& options, TensorsFunction function,
                                       const std::vector<at::Tensor>& inputs);

template <typename Function, std::size_t... kIndices>
TensorsFunction taking_a_list(Function function, std::index_sequence<kIndices...> /*indices*/) {
  return [function = std::move(function)](const std::vector<at::Tensor>& list) mutable {
    return std::vector<at::Tensor>{function(list[kIndices]...)};
  };
}

}  // namespace internal

/// Activation checkpointing. Returns `function(inputs)`, a vector of tensors, but keeps only the
/// inputs, and calls it again during backward, with the same autocast settings and the same numbers
/// from every random generator. Not collective, and it works without a sharded model too.
///
/// `function` is kept until then, so it must not capture anything shorter-lived by reference, and
/// it must run the same operators both times. What it writes to tensors in place, such as
/// BatchNorm's statistics, changes once, but it must not change an input. Its C++ statements do run
/// twice. It works with autograd::grad, retain_graph and create_graph.
template <typename Function>  // Asking whether a ModuleHolder is a std::function does not compile.
std::vector<at::Tensor> recompute(Function function, const std::vector<at::Tensor>& inputs) {
  return internal::recompute_list({}, std::move(function), inputs);
}

template <typename Function>
std::vector<at::Tensor> recompute(const RecomputeOptions& options, Function function,
                                  const std::vector<at::Tensor>& inputs) {
  return internal::recompute_list(options, std::move(function), inputs);
}

/// The same, for a module or function that takes tensors and returns one: `recompute(block, x)`.
template <typename Function, typename... More>
at::Tensor recompute(const RecomputeOptions& options, Function function, const at::Tensor& input,
                     const More&... more) {
  return internal::recompute_list(
             options,
             internal::taking_a_list(std::move(function), std::index_sequence_for<int, More...>()),
             std::vector<at::Tensor>{input, more...})
      .front();
}

template <typename Function, typename... More,
          typename = std::enable_if_t<!std::is_same_v<Function, RecomputeOptions>>>
at::Tensor recompute(Function function, const at::Tensor& input, const More&... more) {
  return recompute(RecomputeOptions(), std::move(function), input, more...);
}

}  // namespace lockstep
