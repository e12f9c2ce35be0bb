#include "lockstep/offload/io/io_engine.h"

#include <fcntl.h>
#include <liburing.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lockstep/collectives/error.h"
#include "lockstep/offload/io/notice.h"

namespace lockstep::internal {
namespace {

// Without io_uring, each block in flight takes a thread.
constexpr int kMostBlockingThreads = 16;

std::string describe(int error) { return std::generic_category().message(error); }

void say_buffered(const File& file, int error) {
  say_once("direct", absl::StrCat("'", file.path().string(), "' does not allow direct I/O (",
                                  describe(error), "), so it goes through the page cache"));
}

void close_ring(io_uring* ring) {
  io_uring_queue_exit(ring);
  delete ring;
}

// Returns 0 or an errno. Kernels before 5.6 have rings, but no plain reads on them.
int open_ring(io_uring& ring, int depth) {
  std::size_t none = 0;
  if (const int fault = injected_fault(IoCall::kOpen, "io_uring", none)) return fault;
  if (const int result = io_uring_queue_init(depth, &ring, 0); result < 0) return -result;
  if ((ring.features & IORING_FEAT_RW_CUR_POS) != 0) return 0;
  io_uring_queue_exit(&ring);
  return ENOSYS;
}

}  // namespace

struct IoEngine::Request {
  IoCall call;
  std::shared_ptr<const IoFile> file;
  std::span<char> bytes;  // Not yet in a block.
  std::int64_t offset;
  std::shared_ptr<void> owner;
  int blocks_out = 0;
  std::exception_ptr error{};
  std::promise<void> done{};
};

struct IoEngine::Block {
  std::shared_ptr<Request> request;
  std::span<char> bytes;
  std::int64_t offset;
  bool is_direct = false;
  bool direct_failed = false;

  // Chooses how to make the next call. Returns its size, or minus the errno that it must fail with.
  std::int64_t prepare() {
    std::size_t size = bytes.size();
    if (const int fault = injected_fault(request->call, path(), size)) return -fault;
    const auto address = reinterpret_cast<std::uintptr_t>(bytes.data());
    is_direct = request->file->direct && !direct_failed &&
                (address | static_cast<std::uintptr_t>(offset) | size) % kIoAlignment == 0;
    return static_cast<std::int64_t>(size);
  }
  int descriptor() const {
    return (is_direct ? *request->file->direct : request->file->buffered).descriptor();
  }
  const std::filesystem::path& path() const { return request->file->buffered.path(); }
  bool reads() const { return request->call == IoCall::kRead; }
};

IoFile::IoFile(File file, const AioOptions& options) : buffered(std::move(file)) {
  if (!options.direct()) return;
  direct = buffered.reopen(O_DIRECT);
  if (direct) {
    // Reading ahead would cache pages that direct writes are changing.
    posix_fadvise(buffered.descriptor(), 0, 0, POSIX_FADV_RANDOM);
  } else {
    say_buffered(buffered, errno);
  }
}

void check_options(const AioOptions& options) {
  const auto require = [](const char* name, std::int64_t value, std::int64_t step,
                          std::int64_t most) {
    if (value >= step && value <= most && value % step == 0) return;
    throw Error(absl::StrCat("AioOptions::", name, " must be ",
                             step > 1 ? absl::StrCat("a multiple of ", step, " ") : "", "from ",
                             step, " to ", most, ", not ", value));
  };
  require("block_size", options.block_size(), kIoAlignment, 1 << 30);
  require("queue_depth", options.queue_depth(), 1, 4096);
  require("parallelism", options.parallelism(), 1, 64);
}

IoEngine::IoEngine(const AioOptions& options) : options_(options) {
  check_options(options);
  for (int i = 0; options.io_uring() && i < options.parallelism(); ++i) {
    auto ring = std::make_unique<io_uring>();
    if (const int error = open_ring(*ring, options.queue_depth())) {
      say_once("io_uring", absl::StrCat("io_uring is unavailable (", describe(error),
                                        "), so files are read and written by threads"));
      rings_.clear();
      break;
    }
    rings_.emplace_back(ring.release(), close_ring);
  }
  for (const Ring& ring : rings_) threads_.emplace_back([this, &ring] { work_with_ring(*ring); });
  const int blocking =
      std::max(options.parallelism(),
               std::min(options.parallelism() * options.queue_depth(), kMostBlockingThreads));
  for (int i = 0; rings_.empty() && i < blocking; ++i) {
    threads_.emplace_back([this] { work_blocking(); });
  }
}

IoEngine::~IoEngine() {
  {
    const MutexLock lock(mutex_);
    stopping_ = true;
  }
  has_work_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

std::shared_future<void> IoEngine::submit(IoCall call, std::shared_ptr<const IoFile> file,
                                          std::span<char> bytes, std::int64_t offset,
                                          std::shared_ptr<void> owner) {
  auto request =
      std::make_shared<Request>(Request{call, std::move(file), bytes, offset, std::move(owner)});
  std::shared_future<void> done = request->done.get_future();
  if (bytes.empty()) {
    request->done.set_value();
    return done;
  }
  {
    const MutexLock lock(mutex_);
    queue_.push_back(std::move(request));
  }
  has_work_.notify_all();
  return done;
}

std::optional<IoEngine::Block> IoEngine::take(bool wait) {
  MutexLock lock(mutex_);
  while (wait && !stopping_ && queue_.empty()) lock.wait(has_work_);
  if (queue_.empty()) return std::nullopt;
  const std::shared_ptr<Request> request = queue_.front();
  // The ends of a request that are no whole pages are blocks of their own.
  const std::int64_t left = std::ssize(request->bytes);
  const std::int64_t phase = request->offset % kIoAlignment;
  const std::int64_t size = phase != 0 || left < kIoAlignment
                                ? std::min(left, kIoAlignment - phase)
                                : std::min(left - (left % kIoAlignment), options_.block_size());
  Block block{request, request->bytes.first(size), request->offset};
  request->bytes = request->bytes.subspan(size);
  request->offset += size;
  ++request->blocks_out;
  if (request->bytes.empty()) queue_.pop_front();
  return block;
}

bool IoEngine::advance(Block& block, std::int64_t result) {
  if (result == -EINTR || result == -EAGAIN) return true;
  if (result == -EINVAL && block.is_direct) {
    say_buffered(block.request->file->buffered, EINVAL);
    block.is_direct = false;
    block.direct_failed = true;
    return true;
  }
  if (result > 0) {
    block.bytes = block.bytes.subspan(result);
    block.offset += result;
    if (!block.bytes.empty()) return true;
  }
  Request& request = *block.request;
  std::exception_ptr error;
  try {
    if (result == 0 && block.reads()) {
      request.file->buffered.fail_truncated(block.offset + std::ssize(block.bytes));
    }
    if (result <= 0) {
      fail_io(block.reads() ? "read" : "write", block.path(),
              result < 0 ? static_cast<int>(-result) : ENOSPC);
    }
  } catch (const Error&) {
    error = std::current_exception();
  }
  MutexLock lock(mutex_);
  if (error && !request.error) {
    request.error = error;
    request.bytes = {};
    std::erase(queue_, block.request);
  }
  if (--request.blocks_out > 0 || !request.bytes.empty()) return false;
  lock.unlock();
  request.owner.reset();
  request.file.reset();
  if (request.error) {
    request.done.set_exception(request.error);
  } else {
    request.done.set_value();
  }
  return false;
}

void IoEngine::work_with_ring(io_uring& ring) {
  std::vector<Block> blocks(options_.queue_depth());
  std::vector<Block*> idle;
  for (Block& block : blocks) idle.push_back(&block);
  const auto issue = [&](Block& block) {
    std::int64_t size = block.prepare();
    while (size < 0 && advance(block, size)) size = block.prepare();
    if (size < 0) {
      idle.push_back(&block);
      return;
    }
    io_uring_sqe* entry = io_uring_get_sqe(&ring);
    if (block.reads()) {
      io_uring_prep_read(entry, block.descriptor(), block.bytes.data(), size, block.offset);
    } else {
      io_uring_prep_write(entry, block.descriptor(), block.bytes.data(), size, block.offset);
    }
    io_uring_sqe_set_data(entry, &block);
  };
  while (true) {
    while (!idle.empty()) {
      std::optional<Block> next = take(/*wait=*/idle.size() == blocks.size());
      if (!next) break;
      Block& block = *idle.back();
      idle.pop_back();
      issue(block = std::move(*next));
    }
    if (idle.size() == blocks.size()) return;
    // It fails only for a signal or a passing lack of memory, and then the loop comes back here.
    io_uring_submit_and_wait(&ring, 1);
    for (io_uring_cqe* entry = nullptr; io_uring_peek_cqe(&ring, &entry) == 0;) {
      Block& block = *static_cast<Block*>(io_uring_cqe_get_data(entry));
      const int result = entry->res;
      io_uring_cqe_seen(&ring, entry);
      if (advance(block, result)) {
        issue(block);
      } else {
        idle.push_back(&block);
      }
    }
  }
}

void IoEngine::work_blocking() {
  while (std::optional<Block> block = take(/*wait=*/true)) {
    std::int64_t result = 0;
    do {
      result = block->prepare();
      if (result < 0) continue;
      result = block->reads()
                   ? pread(block->descriptor(), block->bytes.data(), result, block->offset)
                   : pwrite(block->descriptor(), block->bytes.data(), result, block->offset);
      if (result < 0) result = -errno;
    } while (advance(*block, result));
  }
}

}  // namespace lockstep::internal
