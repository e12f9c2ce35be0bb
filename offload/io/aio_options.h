#pragma once

#include <torch/arg.h>

#include <cstdint>

namespace lockstep {

/// How files are read and written. `lockstep io-bench FOLDER` finds the best for a disk.
struct AioOptions {
  /// Requests are cut into blocks of this many bytes: a multiple of 4,096, up to 1 GiB.
  TORCH_ARG(std::int64_t, block_size) = 1 << 20;
  /// The blocks that each thread keeps in flight, from 1 to 4,096.
  TORCH_ARG(int, queue_depth) = 32;
  /// The threads that submit blocks, from 1 to 64.
  TORCH_ARG(int, parallelism) = 1;
  /// Bypasses the page cache (O_DIRECT), for data whose address and offset are multiples of 4,096.
  TORCH_ARG(bool, direct) = true;
  /// With false, uses threads and blocking calls, as happens by itself where io_uring is forbidden.
  TORCH_ARG(bool, io_uring) = true;
};

}  // namespace lockstep
