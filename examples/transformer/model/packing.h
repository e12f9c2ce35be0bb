#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/arange.h>
#include <cstdint>
#include <vector>

namespace transformer {

/// How examples lie end to end in a batch's rows. By default, each row is one.
struct Packing {
  std::vector<std::int64_t> lengths{};
  /// [batch, length], on the device. They start again with each example.
  at::Tensor positions{};
  /// [batch, length] of bool, false for padding. Undefined if there is none.
  at::Tensor is_real{};

  /// Those, or [length].
  at::Tensor positions_of(const at::Tensor& tokens) const {
    return positions.defined() ? positions : at::arange(tokens.size(1), tokens.options());
  }
};

}  // namespace transformer
