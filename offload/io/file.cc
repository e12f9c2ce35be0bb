#include "lockstep/offload/io/file.h"

#include <fcntl.h>
#include <ftw.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <system_error>
#include <utility>

#include "absl/base/no_destructor.h"
#include "absl/strings/str_cat.h"
#include "lockstep/collectives/error.h"

namespace lockstep::internal {
namespace {

namespace fs = std::filesystem;

IoFault& io_fault() {
  static absl::NoDestructor<IoFault> fault;
  return *fault;
}

// Returns what `system_call` returns for the bytes allowed, with errno set if that is negative.
template <typename SystemCall>
std::int64_t attempt(IoCall call, const fs::path& path, std::size_t bytes,
                     const SystemCall& system_call) {
  while (true) {
    const int fault = injected_fault(call, path, bytes);
    errno = fault;
    const std::int64_t result = fault != 0 ? -1 : system_call(bytes);
    if (result >= 0 || errno != EINTR) return result;
  }
}

}  // namespace

void set_io_fault(IoFault fault) { io_fault() = std::move(fault); }

int injected_fault(IoCall call, const fs::path& path, std::size_t& bytes) {
  return io_fault() ? io_fault()(call, path, bytes) : 0;
}

void fail_io(std::string_view verb, const fs::path& path, int error) {
  throw Error(absl::StrCat("cannot ", verb, " '", path.string(),
                           "': ", std::generic_category().message(error)));
}

void fail_damaged(const fs::path& path, std::string_view why) {
  throw DamagedFile(absl::StrCat("'", path.string(), "' is damaged: ", why));
}

File::File(fs::path path, int flags, int mode) : path_(std::move(path)) {
  struct stat status{};
  // Opening a pipe would wait for its other end.
  if (stat(path_.c_str(), &status) == 0 && !S_ISREG(status.st_mode) && (flags & O_DIRECTORY) == 0) {
    throw Error(absl::StrCat("'", path_.string(), "' is not a regular file"));
  }
  descriptor_ = static_cast<int>(attempt(IoCall::kOpen, path_, 0, [&](std::size_t) {
    return open(path_.c_str(), flags | O_CLOEXEC, mode);
  }));
  if (descriptor_ < 0) fail_io((flags & O_ACCMODE) == O_RDONLY ? "read" : "write", path_, errno);
}

File File::open_to_read(fs::path path) { return {std::move(path), O_RDONLY}; }

File File::create(fs::path path) { return {std::move(path), O_WRONLY | O_CREAT | O_EXCL}; }

File File::create_nameless(fs::path label) {
  File file;
  file.path_ = std::move(label);
  file.descriptor_ = static_cast<int>(attempt(IoCall::kOpen, file.path_, 0, [&](std::size_t) {
    const int nameless =
        open(file.path_.parent_path().c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);
    if (nameless >= 0 || (errno != EOPNOTSUPP && errno != EISDIR)) return nameless;
    std::string name = file.path_.string() + "-XXXXXX";
    const int named = mkostemp(name.data(), O_CLOEXEC);
    if (named >= 0) unlink(name.c_str());
    return named;
  }));
  if (file.descriptor_ < 0) fail_io("write", file.path_, errno);
  return file;
}

std::optional<File> File::reopen(int flags) const {
  File file;
  file.path_ = path_;
  const std::string own = absl::StrCat("/proc/self/fd/", descriptor_);
  file.descriptor_ = static_cast<int>(attempt(IoCall::kReopen, path_, 0, [&](std::size_t) {
    return open(own.c_str(), (fcntl(descriptor_, F_GETFL) & O_ACCMODE) | O_CLOEXEC | flags);
  }));
  if (file.descriptor_ < 0) return std::nullopt;
  return file;
}

void File::fail_truncated(std::int64_t needed) const {
  fail_damaged(path_, absl::StrCat("it is truncated, with ", size(), " bytes where ", needed,
                                   " are needed"));
}

File::File(File&& other) noexcept
    : path_(std::move(other.path_)), descriptor_(std::exchange(other.descriptor_, -1)) {}

File& File::operator=(File&& other) noexcept {
  std::swap(path_, other.path_);
  std::swap(descriptor_, other.descriptor_);
  return *this;
}

File::~File() {
  if (descriptor_ >= 0) close(descriptor_);
}

std::int64_t File::size() const {
  struct stat status{};
  if (fstat(descriptor_, &status) != 0) fail_io("read", path_, errno);
  return status.st_size;
}

void File::read(std::span<char> bytes, std::int64_t offset) const {
  while (!bytes.empty()) {
    const std::int64_t count = attempt(IoCall::kRead, path_, bytes.size(), [&](std::size_t most) {
      return pread(descriptor_, bytes.data(), most, offset);
    });
    if (count < 0) fail_io("read", path_, errno);
    if (count == 0) fail_truncated(offset + std::ssize(bytes));
    bytes = bytes.subspan(count);
    offset += count;
  }
}

void File::write(std::string_view bytes, std::int64_t offset) const {
  while (!bytes.empty()) {
    const std::int64_t count = attempt(IoCall::kWrite, path_, bytes.size(), [&](std::size_t most) {
      return pwrite(descriptor_, bytes.data(), most, offset);
    });
    if (count <= 0) fail_io("write", path_, count < 0 ? errno : ENOSPC);
    bytes.remove_prefix(count);
    offset += count;
  }
}

std::string File::read(std::int64_t offset, std::int64_t count) const {
  std::string bytes(count, '\0');
  read(bytes, offset);
  return bytes;
}

void File::sync() const {
  const auto synced =
      attempt(IoCall::kSync, path_, 0, [&](std::size_t) { return fsync(descriptor_); });
  // Some file systems cannot sync a folder.
  if (synced < 0 && errno != EINVAL) fail_io("write", path_, errno);
}

std::string read_file(const fs::path& path, std::int64_t limit) {
  const File file = File::open_to_read(path);
  const std::int64_t size = file.size();
  if (size > limit) {
    throw Error(
        absl::StrCat("'", path.string(), "' has ", size, " bytes, and the limit is ", limit));
  }
  return file.read(0, size);
}

void make_folder(const fs::path& path) {
  std::error_code error;
  if (path.empty() || fs::is_directory(path, error)) return;
  if (path.has_relative_path()) make_folder(path.parent_path());
  const auto made =
      attempt(IoCall::kOpen, path, 0, [&](std::size_t) { return mkdir(path.c_str(), 0777); });
  if (const int cause = errno; made < 0 && !fs::is_directory(path, error)) {
    fail_io("make the folder", path, cause);
  }
  sync_folder(path.parent_path());
}

void sync_folder(const fs::path& path) {
  File(path.empty() ? "." : path, O_RDONLY | O_DIRECTORY).sync();
}

void rename_path(const fs::path& from, const fs::path& to) {
  const auto renamed = attempt(IoCall::kRename, to, 0,
                               [&](std::size_t) { return std::rename(from.c_str(), to.c_str()); });
  if (renamed < 0) fail_io("write", to, errno);
}

bool exchange_paths(const fs::path& a, const fs::path& b) {
  const auto exchanged = attempt(IoCall::kRename, b, 0, [&](std::size_t) {
    return syscall(SYS_renameat2, AT_FDCWD, a.c_str(), AT_FDCWD, b.c_str(), RENAME_EXCHANGE);
  });
  if (exchanged < 0 && errno != EINVAL && errno != ENOSYS) fail_io("replace", b, errno);
  return exchanged == 0;
}

// Not fs::remove_all: PyTorch's wheels export a copy of it that crashes (pytorch/pytorch#133437).
bool try_remove_path(const fs::path& path) noexcept {
  constexpr int kOpenFolders = 16;
  if (struct stat status; lstat(path.c_str(), &status) != 0) return errno == ENOENT;
  const auto remove_entry = [](const char* entry, const struct stat*, int, FTW*) {
    return std::remove(entry) == 0 || errno == ENOENT ? 0 : -1;
  };
  return nftw(path.c_str(), remove_entry, kOpenFolders, FTW_DEPTH | FTW_PHYS) == 0;
}

void remove_path(const fs::path& path) {
  const auto removed = attempt(IoCall::kRemove, path, 0,
                               [&](std::size_t) { return try_remove_path(path) ? 0 : -1; });
  if (removed < 0) fail_io("remove", path, errno);
}

}  // namespace lockstep::internal
