#include "lockstep/offload/buffer_pool.h"

#include <algorithm>
#include <utility>

#include "lockstep/offload/memory.h"

namespace lockstep::internal {

at::Tensor BufferPool::acquire(std::int64_t numel, at::ScalarType dtype, Stream stream) {
  const std::int64_t bytes = numel * static_cast<std::int64_t>(c10::elementSize(dtype));
  // A small unit that took a huge buffer would force a second huge one into being.
  auto buffer = find_idle(bytes, 2 * bytes);
  if (buffer == buffers_.end()) {
    // The new buffer can do the work of one that is a little smaller, so that one goes. The pool
    // thus settles at a few buffers for each doubling of size.
    if (const auto outgrown = find_idle(bytes / 2, bytes); outgrown != buffers_.end()) {
      free(outgrown);
    }
    at::Tensor fresh = allocate(bytes, at::kByte, device_);
    streams_.note("allocate", {.writes = {fresh}});
    // CUDA's allocator hands out memory that the compute stream may still be working on.
    buffer = buffers_.insert(buffers_.end(), {std::move(fresh), streams_.record(Stream::kCompute)});
  }
  streams_.wait(stream, buffer->last_use, Edge::kBufferReused);
  buffer->idle = false;
  return buffer->bytes.narrow(0, 0, bytes).view(dtype);
}

void BufferPool::release(const at::Tensor& tensor, Stream stream, Event last_use) {
  const auto buffer =
      std::ranges::find_if(buffers_, [&](const Buffer& b) { return b.bytes.is_alias_of(tensor); });
  TORCH_INTERNAL_ASSERT(buffer != buffers_.end() && !buffer->idle);
  buffer->last_use = streams_.note_released(tensor, stream, std::move(last_use));
  buffer->idle = true;
  std::rotate(buffer, buffer + 1, buffers_.end());
}

void BufferPool::trim() {
  for (std::size_t i = buffers_.size(); i-- > 0;) {
    if (buffers_[i].idle) free(buffers_.begin() + static_cast<std::ptrdiff_t>(i));
  }
}

std::int64_t BufferPool::allocated_bytes() const {
  std::int64_t total = 0;
  for (const Buffer& buffer : buffers_) total += buffer.bytes.numel();
  return total;
}

std::vector<BufferPool::Buffer>::iterator BufferPool::find_idle(std::int64_t least,
                                                                std::int64_t most) {
  auto best = buffers_.end();
  for (auto buffer = buffers_.begin(); buffer != buffers_.end(); ++buffer) {
    const std::int64_t size = buffer->bytes.numel();
    if (!buffer->idle || size < least || size > most) continue;
    if (best == buffers_.end() || size < best->bytes.numel()) best = buffer;
  }
  return best;
}

// The allocator knows of the compute stream alone.
void BufferPool::free(std::vector<Buffer>::iterator buffer) {
  streams_.wait(Stream::kCompute, buffer->last_use, Edge::kBufferFreed);
  buffers_.erase(buffer);
}

}  // namespace lockstep::internal
