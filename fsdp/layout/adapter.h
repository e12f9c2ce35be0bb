#pragma once

#include <ATen/core/Tensor.h>
#include <string_view>

#include "lockstep/fsdp/layout/part.h"

namespace lockstep::internal {

inline constexpr std::string_view kLoraA = "lora_a";
inline constexpr std::string_view kLoraB = "lora_b";

// A weight's LoRA adapter.
struct Adapter {
  int a = 0;  // Parameters.
  int b = 0;
  double scale = 1;
  int input_dimension = 1;  // Of the weight.

  // What it adds to some rows of the weight, given the two parameters' values.
  at::Tensor update(const at::Tensor& a_values, const at::Tensor& b_values,
                    const Range& rows) const {
    const at::Tensor left = input_dimension == 0 ? a_values : b_values.t();
    const at::Tensor right = input_dimension == 0 ? b_values : a_values.t();
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    return left.slice(0, rows.begin, rows.end).mul(scale).mm(right);
  }
  at::Tensor update(const at::Tensor& a_values, const at::Tensor& b_values) const {
    return update(a_values, b_values,
                  {0, input_dimension == 0 ? a_values.size(0) : b_values.size(1)});
  }
};

}  // namespace lockstep::internal
