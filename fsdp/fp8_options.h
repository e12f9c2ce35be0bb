#pragma once

#include <torch/arg.h>
#include <cstdint>
#include <functional>
#include <string>
#include <utility>

namespace lockstep {

enum class Fp8Scaling : std::uint8_t {
  /// e4m3 for inputs and weights, and e5m2 for gradients. Weights are gathered in FP8.
  kPerTensor,
  /// e4m3 throughout, which is closer and slower. Weights are gathered as they would be without
  /// FP8.
  kPerRow,
};

/// Linear layers' products in FP8, for MixedPrecisionPolicy::fp8. A layer is a submodule with a
/// matrix named `weight`, which is no embedding, is not tied, and whose sizes on each rank are
/// multiples of 16. Others stay as they are, and so do the weights of an Experts layer. It needs a
/// CPU, or a GPU of compute capability 8.9 or more.
struct Fp8Options {
  using Filter = std::function<bool(const std::string&)>;

  /// Given such a layer's dotted path, says whether to take it. By default, all are. Leave a
  /// language model's head out.
  TORCH_ARG(Filter, filter);
  TORCH_ARG(Fp8Scaling, scaling) = Fp8Scaling::kPerTensor;
};

}  // namespace lockstep
