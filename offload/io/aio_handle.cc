#include "lockstep/offload/io/aio_handle.h"

#include <c10/core/DeviceGuard.h>
#include <c10/core/Event.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/core/thread_pool.h>
#include <c10/util/accumulate.h>
#include <fcntl.h>

#include <atomic>
#include <chrono>
#include <deque>
#include <limits>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lockstep/collectives/control/exit_status.h"
#include "lockstep/collectives/control/message.h"
#include "lockstep/collectives/control/mutex.h"
#include "lockstep/offload/cuda/cuda_io.h"
#include "lockstep/offload/io/notice.h"
#include "lockstep/offload/io/staged_io.h"
#include "lockstep/offload/memory.h"

namespace lockstep {
namespace internal {

struct TensorTransfer {
  explicit TensorTransfer(std::shared_future<void> done) : done(std::move(done)) {}

  bool is_done() const {
    return done.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  }
  // Waits. Null if it succeeded.
  std::exception_ptr error() const {
    try {
      done.get();
      return nullptr;
    } catch (const std::exception&) {
      return std::current_exception();
    }
  }

  std::shared_future<void> done;
  std::atomic<bool> reported = false;
};

class TensorIo {
 public:
  TensorIo(const AioOptions& options, bool tries_gds)
      : options_(options), tries_gds_(tries_gds), engine_(options) {}
  TensorIo(const TensorIo&) = delete;
  TensorIo& operator=(const TensorIo&) = delete;
  ~TensorIo() {
    while (true) {
      try {
        wait();
        return;
      } catch (const std::exception& error) {
        report_at_last(message_of(error));
      }
    }
  }

  const AioOptions& options() const { return options_; }

  std::shared_ptr<TensorTransfer> start(IoCall call, const at::Tensor& tensor,
                                        const std::filesystem::path& path, std::int64_t offset) {
    if (!tensor.defined() || tensor.layout() != at::kStrided || !tensor.is_contiguous() ||
        !(tensor.is_cpu() || tensor.is_cuda())) {
      throw Error(
          absl::StrCat("I/O on '", path.string(), "' needs a contiguous CPU or CUDA tensor"));
    }
    const auto bytes = static_cast<std::int64_t>(tensor.nbytes());
    if (offset < 0 || offset > std::numeric_limits<std::int64_t>::max() - bytes) {
      throw Error(absl::StrCat("I/O on '", path.string(), "' cannot start at offset ", offset));
    }
    const std::span<char> memory = memory_of(tensor);
    make_room();
    const int writing = (tries_gds_ && tensor.is_cuda() ? O_RDWR : O_WRONLY) | O_CREAT;
    auto file = std::make_shared<const IoFile>(
        File(path, call == IoCall::kRead ? O_RDONLY : writing), options_);
    const MutexLock lock(mutex_);
    return pending_.emplace_back(std::make_shared<TensorTransfer>(
        tensor.is_cpu() ? engine_.submit(call, std::move(file), memory, offset,
                                         std::make_shared<at::Tensor>(tensor))
                        : start_on_device(call, std::move(file), tensor, offset)));
  }

  void wait() {
    MutexLock lock(mutex_);
    const auto all = pending_;
    lock.unlock();
    for (const auto& transfer : all) transfer->done.wait();
    for (const auto& transfer : all) {
      const std::exception_ptr error = transfer->error();
      if (error && !transfer->reported.exchange(true)) std::rethrow_exception(error);
    }
  }

 private:
  // Each request holds two descriptors.
  static constexpr std::ptrdiff_t kMostOpenRequests = 128;
  static constexpr std::int64_t kStagingBytes = 32 << 20;

  void make_room() {
    MutexLock lock(mutex_);
    std::erase_if(pending_, [](const auto& each) {
      return each->is_done() && (each->reported || !each->error());
    });
    if (std::ssize(pending_) < kMostOpenRequests) return;
    const auto earlier = *(pending_.end() - kMostOpenRequests);
    lock.unlock();
    earlier->done.wait();
  }

  // One thread makes these transfers, on a stream of its own, once the caller's work so far is
  // done.
  std::shared_future<void> start_on_device(IoCall call, std::shared_ptr<const IoFile> file,
                                           const at::Tensor& tensor, std::int64_t offset) {
    const c10::DeviceGuard on_its_gpu(tensor.device());
    const c10::impl::VirtualGuardImpl api(tensor.device().type());
    const auto ready = std::make_shared<c10::Event>(tensor.device().type());
    ready->record(api.getStream(tensor.device()));
    const auto promise = std::make_shared<std::promise<void>>();
    std::shared_future<void> done = promise->get_future();
    if (!device_thread_) device_thread_ = std::make_unique<c10::ThreadPool>(1);
    device_thread_->run([=, this, file = std::move(file),
                         stream = api.getStreamFromGlobalPool(tensor.device(), false)] {
      try {
        // For good, or destroying `ready` would make a context on GPU 0.
        c10::impl::VirtualGuardImpl(tensor.device().type()).setDevice(tensor.device());
        const c10::InferenceMode untracked;
        const c10::StreamGuard on_stream(stream);
        ready->synchronize();
        transfer_on_device(call, file, as_bytes(tensor), offset);
        promise->set_value();
      } catch (const std::exception&) {
        promise->set_exception(std::current_exception());
      }
    });
    return done;
  }

  void transfer_on_device(IoCall call, const std::shared_ptr<const IoFile>& file,
                          const at::Tensor& bytes, std::int64_t offset) {
    if (tries_gds_) {
      const std::string obstacle =
          file->direct ? transfer_by_gds(call, *file->direct, memory_of(bytes), offset)
                       : "it needs direct I/O";
      if (obstacle.empty()) return;
      say_once("gds", absl::StrCat("GPUDirect Storage is unavailable for '",
                                   file->buffered.path().string(), "' (", obstacle,
                                   "), so data is staged in pinned memory"));
    }
    if (!staging_.defined()) staging_ = allocate_pinned(kStagingBytes, at::kByte, bytes.device());
    transfer_staged(engine_, call, file, bytes, offset, staging_);
  }

  AioOptions options_;
  bool tries_gds_;
  at::Tensor staging_;
  IoEngine engine_;
  Mutex mutex_;
  std::deque<std::shared_ptr<TensorTransfer>> pending_ ABSL_GUARDED_BY(mutex_);
  std::unique_ptr<c10::ThreadPool> device_thread_;
};

}  // namespace internal

using internal::IoCall;

AioRequest::AioRequest(std::shared_ptr<internal::TensorTransfer> transfer)
    : transfer_(std::move(transfer)) {}

void AioRequest::wait() const {
  transfer_->done.wait();
  transfer_->reported = true;
  transfer_->done.get();
}

bool AioRequest::is_done() const { return transfer_->is_done(); }

AioHandle::AioHandle(std::unique_ptr<internal::TensorIo> io) : io_(std::move(io)) {}
AioHandle::AioHandle(AioHandle&& other) noexcept = default;
AioHandle& AioHandle::operator=(AioHandle&& other) noexcept = default;
AioHandle::~AioHandle() = default;

void AioHandle::read(const at::Tensor& tensor, const std::filesystem::path& file,
                     std::int64_t offset) {
  read_async(tensor, file, offset).wait();
}

void AioHandle::write(const at::Tensor& tensor, const std::filesystem::path& file,
                      std::int64_t offset) {
  write_async(tensor, file, offset).wait();
}

AioRequest AioHandle::read_async(const at::Tensor& tensor, const std::filesystem::path& file,
                                 std::int64_t offset) {
  return AioRequest(io_->start(IoCall::kRead, tensor, file, offset));
}

AioRequest AioHandle::write_async(const at::Tensor& tensor, const std::filesystem::path& file,
                                  std::int64_t offset) {
  return AioRequest(io_->start(IoCall::kWrite, tensor, file, offset));
}

void AioHandle::wait() { io_->wait(); }

const AioOptions& AioHandle::options() const { return io_->options(); }

AioHandle aio_handle(const AioOptions& options) {
  return AioHandle(std::make_unique<internal::TensorIo>(options, /*tries_gds=*/false));
}

AioHandle gds_handle(const AioOptions& options) {
  return AioHandle(std::make_unique<internal::TensorIo>(options, /*tries_gds=*/true));
}

at::Tensor pinned_empty(at::IntArrayRef sizes, at::ScalarType dtype) {
  if (std::ranges::any_of(sizes, [](std::int64_t size) { return size < 0; })) {
    throw Error(c10::str("pinned_empty cannot make a tensor of shape ", sizes));
  }
  return internal::allocate_pinned(c10::multiply_integers(sizes), dtype, internal::gpu_in_use())
      .view(sizes);
}

}  // namespace lockstep
