#pragma once

#include <ATen/core/Tensor.h>
#include <cstdint>

namespace lockstep::internal {

// Of a dense tensor's shape, dtype and values, on any device and in any memory format.
std::uint32_t checksum_of(const at::Tensor& tensor);

}  // namespace lockstep::internal
