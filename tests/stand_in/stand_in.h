// A stand-in GPU. A libtorch without CUDA leaves CUDA's dispatch key, hooks and allocators free,
// and linking this fills them, so that Lockstep takes its CUDA path unchanged. Each operator runs
// at once, on the CPU, and what would be undefined on a GPU is a *fault*, which ends the process
// with a message. It shows no speed. docs/stand-in.md lists what it catches and what it leaves out.
#pragma once

#include <cstdint>

namespace lockstep::stand_in {

inline constexpr int kGpuCount = 8;

// Since the process began. If STAND_IN_COUNTS names a file, they are added to it at exit, as a line
// of JSON.
struct Counts {
  std::int64_t launches = 0;  // Operators, copies, kernels and collectives.
  std::int64_t host_waits = 0;
  std::int64_t drains = 0;  // Host waits that leave the default stream with nothing to do.
  std::int64_t bus_bytes = 0;
  std::int64_t peak_bytes = 0;
  // NCCL gives each pair of ranks buffers of their own at the first send, however small.
  std::int64_t pairs_connected = 0;
};
Counts counts();

}  // namespace lockstep::stand_in
