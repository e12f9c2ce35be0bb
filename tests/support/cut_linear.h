#pragma once

#include <ATen/core/Tensor.h>
#include <cstdint>

namespace lockstep::testing {

// linear(x, weight, bias), for a weight of this whole size that may be cut over a team: along its
// outputs (dimension 0) together with the bias, or along its inputs. The result is whole.
at::Tensor cut_linear(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias,
                      std::int64_t outputs, std::int64_t dimension);

}  // namespace lockstep::testing
