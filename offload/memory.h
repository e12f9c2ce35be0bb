#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>

namespace lockstep::internal {

// An uninitialised one-dimensional tensor that is not worth caching once it is freed.
at::Tensor allocate(std::int64_t numel, at::ScalarType dtype, c10::Device device);

inline constexpr std::size_t kPageBytes = 4096;

// Host memory straight from the system, in huge pages where possible: their first touch is several
// times cheaper. Throws if there is none.
void* map_pages(std::size_t bytes);
void unmap_pages(void* data, std::size_t bytes);

}  // namespace lockstep::internal
