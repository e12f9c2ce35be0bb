#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

namespace lockstep::internal {

// An uninitialised one-dimensional tensor that is not worth caching once it is freed.
at::Tensor allocate(std::int64_t numel, at::ScalarType dtype, c10::Device device);
// Whether so many more bytes could be allocated and used now; on the host, by each of `processes`.
bool has_room(std::int64_t bytes, c10::Device device, int processes);

// The same on the host, aligned to a page. If a GPU is given, copies to and from it are
// asynchronous. Unlike libtorch's pinned memory, it is not rounded up to a power of two.
at::Tensor allocate_pinned(std::int64_t numel, at::ScalarType dtype,
                           std::optional<c10::Device> gpu);

// The memory of a contiguous tensor.
std::span<char> memory_of(const at::Tensor& tensor);
at::Tensor as_bytes(const at::Tensor& tensor);

inline constexpr std::size_t kPageBytes = 4096;

// Host memory straight from the system, in huge pages where possible: their first touch is several
// times cheaper. Throws if there is none.
void* map_pages(std::size_t bytes);
void unmap_pages(void* data, std::size_t bytes);

}  // namespace lockstep::internal
