// The seam for file I/O. Checkpoints and swap files are read and written through it, so that tests
// can make any call fail. Every failure is an Error that names the file and the cause.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace lockstep::internal {

enum class IoCall : std::uint8_t {
  kOpen,
  kReopen,
  kRead,
  kWrite,
  kSync,
  kRename,
  kRemove,
  kReserve
};

// Runs before each call, on the caller's thread, with the bytes to be moved, which it may reduce.
// Returns 0, or an errno for the call to fail with.
using IoFault = std::function<int(IoCall, const std::filesystem::path&, std::size_t& bytes)>;
void set_io_fault(IoFault fault);
int injected_fault(IoCall call, const std::filesystem::path& path, std::size_t& bytes);

// Throws "cannot VERB 'PATH': CAUSE".
[[noreturn]] void fail_io(std::string_view verb, const std::filesystem::path& path, int error);
// Throws a DamagedFile: "'PATH' is damaged: WHY".
[[noreturn]] void fail_damaged(const std::filesystem::path& path, std::string_view why);

// An open regular file. Reads and writes are safe from any thread.
class File {
 public:
  // `flags` are those of open(2).
  File(std::filesystem::path path, int flags, int mode = 0666);
  static File open_to_read(std::filesystem::path path);
  // It must not exist yet.
  static File create(std::filesystem::path path);

  // In the folder of `label`, which is what errors call it. Only its owner can open it.
  static File create_nameless(std::filesystem::path label);
  // With more flags. On failure, sets errno.
  std::optional<File> reopen(int flags) const;

  File(File&& other) noexcept;
  File& operator=(File&& other) noexcept;
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  const std::filesystem::path& path() const { return path_; }
  int descriptor() const { return descriptor_; }
  std::int64_t size() const;

  // These move all of `bytes`, or throw.
  void read(std::span<char> bytes, std::int64_t offset) const;
  void write(std::string_view bytes, std::int64_t offset) const;
  std::string read(std::int64_t offset, std::int64_t count) const;
  // Returns once what was written would survive a power cut. For a folder, that is its entries.
  void sync() const;

  [[noreturn]] void fail_truncated(std::int64_t needed) const;

 private:
  File() = default;

  std::filesystem::path path_;
  int descriptor_ = -1;
};

// Throws if the file has more than `limit` bytes.
std::string read_file(const std::filesystem::path& path, std::int64_t limit);

// Makes a folder and its parents, durably.
void make_folder(const std::filesystem::path& path);
void sync_folder(const std::filesystem::path& path);
void rename_path(const std::filesystem::path& from, const std::filesystem::path& to);
// Swaps two paths in one step. Returns false where the file system cannot.
bool exchange_paths(const std::filesystem::path& a, const std::filesystem::path& b);
// With all below it, if it exists. Symbolic links are not followed.
void remove_path(const std::filesystem::path& path);
// The same, but a failure returns false and sets errno.
bool try_remove_path(const std::filesystem::path& path) noexcept;

}  // namespace lockstep::internal
