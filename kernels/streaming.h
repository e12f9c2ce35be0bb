// Loops whose results go straight to main memory. An ordinary store first reads the line that it
// overwrites, so for arrays that do not fit in cache these move a third less. Host memory only, of
// any alignment.
#pragma once

#include <cstddef>

namespace lockstep::internal::kernels {

// The arrays do not overlap.
void stream_copy(std::byte* into, const std::byte* from, std::size_t bytes);
// The same, and in the same pass copies to `cached` with ordinary stores.
void stream_copy_twice(std::byte* into, std::byte* cached, const std::byte* from,
                       std::size_t bytes);
// into = a + b. `into` may be `a`.
void stream_add(float* into, const float* a, const float* b, std::size_t count);

}  // namespace lockstep::internal::kernels
