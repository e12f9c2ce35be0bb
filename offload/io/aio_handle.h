// Asynchronous I/O of tensors. It needs no World and no model.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <filesystem>
#include <memory>

#include "lockstep/collectives/error.h"
#include "lockstep/offload/io/aio_options.h"

namespace lockstep {

namespace internal {
class TensorIo;
struct TensorTransfer;
}  // namespace internal

/// A read or write that is under way. It holds its tensor, which must be left alone until a wait
/// has returned or thrown.
class AioRequest {
 public:
  /// Throws an Error that names the file if the request failed. It may be called again.
  void wait() const;
  bool is_done() const;

 private:
  friend class AioHandle;
  explicit AioRequest(std::shared_ptr<internal::TensorTransfer> transfer);

  std::shared_ptr<internal::TensorTransfer> transfer_;
};

/// Moves the bytes of contiguous tensors, of any size and on any device, to and from files.
/// Requests run in any order, so wait between two that overlap. A GPU tensor's request follows the
/// work that is on the current stream. Safe from any thread; nothing here is collective.
///
/// A write makes the file if need be, and leaves the rest of it as it is. It is not synced. A read
/// past the file's end throws a DamagedFile.
class AioHandle {
 public:
  AioHandle(AioHandle&& other) noexcept;
  AioHandle& operator=(AioHandle&& other) noexcept;
  AioHandle(const AioHandle&) = delete;
  AioHandle& operator=(const AioHandle&) = delete;
  /// Waits for all requests, and prints any error that no wait has thrown. The process's exit
  /// status is then not 0.
  ~AioHandle();

  /// `offset` is in bytes.
  void read(const at::Tensor& tensor, const std::filesystem::path& file, std::int64_t offset = 0);
  void write(const at::Tensor& tensor, const std::filesystem::path& file, std::int64_t offset = 0);
  AioRequest read_async(const at::Tensor& tensor, const std::filesystem::path& file,
                        std::int64_t offset = 0);
  AioRequest write_async(const at::Tensor& tensor, const std::filesystem::path& file,
                         std::int64_t offset = 0);

  /// Waits for all requests so far, and then throws the first error that no wait has thrown.
  void wait();

  const AioOptions& options() const;

 private:
  friend AioHandle aio_handle(const AioOptions& options);
  friend AioHandle gds_handle(const AioOptions& options);
  explicit AioHandle(std::unique_ptr<internal::TensorIo> io);

  std::unique_ptr<internal::TensorIo> io_;
};

/// GPU tensors are staged in pinned memory.
AioHandle aio_handle(const AioOptions& options = {});
/// GPU tensors go straight to the disk, by GPUDirect Storage. Where that is unavailable they are
/// staged, which is said once on standard error. cuFile takes one request at a time, and has its
/// own settings in place of `options`.
AioHandle gds_handle(const AioOptions& options = {});

/// An uninitialised host tensor that is aligned for direct I/O. Where there is a GPU, it is pinned,
/// and freeing it waits for the GPU that the process uses.
at::Tensor pinned_empty(at::IntArrayRef sizes, at::ScalarType dtype);

}  // namespace lockstep
