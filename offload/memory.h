#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace lockstep::internal {

// An uninitialised one-dimensional tensor that will live long. On the host it asks for huge pages,
// which make the first touch several times cheaper.
at::Tensor allocate(std::int64_t numel, at::ScalarType dtype, c10::Device device);

}  // namespace lockstep::internal
