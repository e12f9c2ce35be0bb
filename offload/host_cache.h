// libtorch's CPU allocator returns large tensors to the system as soon as they are freed, so every
// step pays page faults for all of its activations and gradients. This cache keeps them for reuse,
// as the CUDA allocator does. It holds at most a sixteenth, or 16 MiB, more than was recently in
// use at once.
#pragma once

#include <cstdint>

namespace lockstep::internal {

// Routes the process's large CPU tensors through the cache from now on, unless the program has
// installed an allocator of its own.
void install_host_cache();

// Call it at each optimizer step. Frees what the last few steps have not used.
void age_host_cache();

// Kept for reuse now.
std::int64_t host_cache_idle_bytes();

}  // namespace lockstep::internal
