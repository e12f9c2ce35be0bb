#include "lockstep/offload/io/swap_file.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "lockstep/collectives/error.h"
#include "lockstep/offload/io/notice.h"

namespace lockstep::internal {
namespace {

namespace fs = std::filesystem;

struct statfs file_system_of(const File& file) {
  struct statfs status{};
  if (fstatfs(file.descriptor(), &status) != 0) fail_io("read", file.path(), errno);
  return status;
}

File open_in(const fs::path& folder) {
  make_folder(folder);
  return File::create_nameless(folder / absl::StrCat("lockstep-swap-", getpid()));
}

std::string amount(std::int64_t bytes) {
  return absl::StrFormat("%d bytes (%.1f GiB)", bytes, static_cast<double>(bytes) / (1 << 30));
}

// Returns 0 or an errno.
int extend(const File& file, std::int64_t from, std::int64_t to) {
  auto bytes = static_cast<std::size_t>(to - from);
  if (const int fault = injected_fault(IoCall::kReserve, file.path(), bytes)) return fault;
  int result = 0;
  do {
    result = fallocate(file.descriptor(), 0, from, to - from);
  } while (result != 0 && errno == EINTR);
  // Some file systems cannot set space aside. The check of what is free must do for those.
  if (result != 0 && errno == EOPNOTSUPP) result = ftruncate(file.descriptor(), to);
  return result == 0 ? 0 : errno;
}

}  // namespace

std::shared_ptr<SwapFile> SwapFile::create(const fs::path& folder, const AioOptions& options) {
  return std::make_shared<SwapFile>(folder, options);
}

SwapFile::SwapFile(fs::path folder, const AioOptions& options)
    : folder_(std::move(folder)), file_(std::make_shared<IoFile>(open_in(folder_), options)) {
  const auto type = file_system_of(file_->buffered).f_type;
  if (type == TMPFS_MAGIC || std::cmp_equal(type, RAMFS_MAGIC)) {
    say_once("tmpfs", absl::StrCat("'", folder_.string(),
                                   "' is in RAM (tmpfs), so offloading to it saves no memory"));
  }
}

void SwapFile::reserve(std::int64_t bytes, std::string_view purpose) {
  const MutexLock lock(mutex_);
  grow(bytes, purpose);
  promised_ += bytes;
}

std::shared_ptr<const SwapFile::Extent> SwapFile::allocate(std::int64_t bytes) {
  bytes = extent_bytes(bytes);
  const MutexLock lock(mutex_);
  const std::int64_t covered = std::min(bytes, promised_);
  grow(bytes - covered, "more state");
  promised_ -= covered;
  allocated_ += bytes;
  // No offset is used twice, which is why an extent starts as zeros.
  const auto release = [bytes](const Extent* extent) {
    SwapFile& file = *extent->file;
    fallocate(file.file_->buffered.descriptor(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
              extent->offset, bytes);
    {
      const MutexLock releasing(file.mutex_);
      file.allocated_ -= bytes;
    }
    delete extent;
  };
  return {new Extent{shared_from_this(), std::exchange(next_, next_ + bytes)}, release};
}

std::int64_t SwapFile::allocated_bytes() const {
  const MutexLock lock(mutex_);
  return allocated_;
}

const std::shared_ptr<const IoFile>& SwapFile::checked() const {
  const MutexLock lock(mutex_);
  check_size();
  return file_;
}

void SwapFile::grow(std::int64_t bytes, std::string_view purpose) {
  // The last page is never written, so that no write can restore the size of a file that was cut.
  const std::int64_t wanted = next_ + promised_ + bytes + kIoAlignment;
  if (wanted <= size_) return;
  check_size();
  const struct statfs status = file_system_of(file_->buffered);
  const auto free = static_cast<std::int64_t>(status.f_bavail * status.f_bsize);
  const bool knows_free = status.f_blocks > 0;
  const int error =
      knows_free && wanted - size_ > free ? ENOSPC : extend(file_->buffered, size_, wanted);
  if (error != 0) {
    const bool is_restored = ftruncate(file_->buffered.descriptor(), size_) == 0;
    throw Error(absl::StrCat("cannot reserve disk space in '", folder_.string(),
                             "': ", std::generic_category().message(error), ". Each rank needs ",
                             amount(bytes), " for ", purpose, ", ",
                             amount(allocated_ + promised_ + bytes), " with what it has already",
                             is_restored ? absl::StrCat(", and ", amount(free), " are free") : ""));
  }
  size_ = wanted;
}

void SwapFile::check_size() const {
  if (file_->buffered.size() < size_) file_->buffered.fail_truncated(size_);
}

}  // namespace lockstep::internal
