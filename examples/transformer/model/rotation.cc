#include "lockstep/examples/transformer/model/rotation.h"

#include <torch/types.h>
#include <algorithm>
#include <cmath>
#include <numbers>

#include "lockstep/operators/fused.h"

namespace transformer {
namespace {

// The turns that a frequency of 1 makes within the original positions.
double turns_per_unit(const RopeConfig& rope) {
  return static_cast<double>(rope.original_positions) / (2 * std::numbers::pi);
}

// YaRN blends along the dimensions, between those that make its two numbers of turns.
at::Tensor kept_by_yarn(const at::Tensor& pairs, const RopeConfig& rope, double head_dim) {
  const auto pair_with = [&](double turns) {
    return head_dim * std::log(turns_per_unit(rope) / turns) / (2 * std::log(rope.theta));
  };
  const double fast = pair_with(rope.fast_turns);
  const double slow = pair_with(rope.slow_turns);
  const double first = std::max(rope.truncate ? std::floor(fast) : fast, 0.0);
  const double last = std::min(rope.truncate ? std::ceil(slow) : slow, head_dim - 1);
  return 1 - ((pairs - first) / (last == first ? 1e-3 : last - first));
}

// In radians per position.
at::Tensor frequencies_of(const RopeConfig& rope, std::int64_t head_dim, c10::Device device) {
  const at::Tensor dimensions = torch::arange(0, head_dim, 2, at::device(device).dtype(at::kFloat));
  const at::Tensor frequencies = torch::pow(rope.theta, dimensions / head_dim).reciprocal();
  if (rope.stretch == RopeConfig::Stretch::kLinear) return frequencies / rope.factor;
  const at::Tensor kept = rope.stretch == RopeConfig::Stretch::kYarn
                              ? kept_by_yarn(dimensions / 2, rope, static_cast<double>(head_dim))
                              : ((frequencies * turns_per_unit(rope)) - rope.slow_turns) /
                                    (rope.fast_turns - rope.slow_turns);
  return torch::lerp(frequencies / rope.factor, frequencies, kept.clamp(0, 1));
}

}  // namespace

at::Tensor rotation_for(const at::Tensor& positions, const RopeConfig& rope,
                        std::int64_t head_dim) {
  const at::Tensor angles =
      positions.unsqueeze(-1) * frequencies_of(rope, head_dim, positions.device());
  const at::Tensor rotation = torch::stack({angles.cos(), angles.sin()});
  return rope.attention_factor == 1 ? rotation : rotation * rope.attention_factor;
}

at::Tensor rotate(const at::Tensor& heads, const at::Tensor& rotation, bool fused) {
  if (fused) return lockstep::rope(heads, rotation[0], rotation[1]);
  const auto halves = heads.chunk(2, -1);
  const at::Tensor cos = rotation[0].unsqueeze(-2);
  const at::Tensor sin = rotation[1].unsqueeze(-2);
  return torch::cat({(halves[0] * cos) - (halves[1] * sin), (halves[1] * cos) + (halves[0] * sin)},
                    -1);
}

}  // namespace transformer
