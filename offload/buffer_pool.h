#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "lockstep/collectives/streams/streams.h"

namespace lockstep::internal {

// Reuses the buffers that hold whole parameters and gradients, so that a steady step allocates
// nothing. A buffer comes back with the event of its last use, and its next user waits for that.
// Which buffer is handed out never depends on whether an event has passed.
class BufferPool {
 public:
  BufferPool(Streams& streams, c10::Device device) : streams_(streams), device_(device) {}

  // An uninitialised one-dimensional tensor, for work that `stream` is given from now on.
  at::Tensor acquire(std::int64_t numel, at::ScalarType dtype, Stream stream);
  // Takes back what acquire() returned. `last_use` is on `stream`, and follows all other uses.
  void release(const at::Tensor& tensor, Stream stream, Event last_use);

  // Frees the idle buffers, after something that needed more of them than a step does.
  void trim();

  // In use or idle.
  std::int64_t allocated_bytes() const;

 private:
  struct Buffer {
    at::Tensor bytes;
    Event last_use;
    bool idle = false;
  };

  // The smallest idle buffer whose size is within these bounds, the earliest released among equals.
  std::vector<Buffer>::iterator find_idle(std::int64_t least, std::int64_t most);

  void free(std::vector<Buffer>::iterator buffer);

  Streams& streams_;
  c10::Device device_;
  std::vector<Buffer> buffers_;  // In the order of their release.
};

}  // namespace lockstep::internal
