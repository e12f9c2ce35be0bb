// Asynchronous reads and writes of bytes. It knows nothing of tensors.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <future>
#include <memory>
#include <optional>
#include <span>
#include <thread>
#include <vector>

#include "lockstep/collectives/control/mutex.h"
#include "lockstep/offload/io/aio_options.h"
#include "lockstep/offload/io/file.h"

struct io_uring;  // NOLINT(readability-identifier-naming): liburing's.

namespace lockstep::internal {

// Of addresses, offsets and sizes, for direct I/O on any disk.
inline constexpr std::int64_t kIoAlignment = 4096;

// A file that is open twice. What is not aligned goes through the page cache, and among requests
// that do not overlap, it never shares a page with what is.
struct IoFile {
  IoFile(File file, const AioOptions& options);

  File buffered;
  std::optional<File> direct;
};

// Throws, naming the option, unless all are within their limits.
void check_options(const AioOptions& options);

// Safe from any thread.
class IoEngine {
 public:
  explicit IoEngine(const AioOptions& options);
  IoEngine(const IoEngine&) = delete;
  IoEngine& operator=(const IoEngine&) = delete;
  // Finishes what was submitted.
  ~IoEngine();

  // `call` is kRead or kWrite. The future is ready, with or without an error, only once `bytes` is
  // no longer touched. `owner` is held until then. Requests are not ordered among each other.
  std::shared_future<void> submit(IoCall call, std::shared_ptr<const IoFile> file,
                                  std::span<char> bytes, std::int64_t offset,
                                  std::shared_ptr<void> owner = nullptr);

 private:
  struct Request;
  struct Block;
  using Ring = std::unique_ptr<io_uring, void (*)(io_uring*)>;

  // With `wait`, returns nothing only once the engine is stopping.
  std::optional<Block> take(bool wait);
  // Counts the result of one system call, and returns whether the block needs another.
  bool advance(Block& block, std::int64_t result);
  void work_with_ring(io_uring& ring);
  void work_blocking();

  AioOptions options_;
  Mutex mutex_;
  std::condition_variable has_work_;
  std::deque<std::shared_ptr<Request>> queue_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<Ring> rings_;
  std::vector<std::thread> threads_;
};

}  // namespace lockstep::internal
