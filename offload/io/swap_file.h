#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string_view>

#include "lockstep/collectives/control/mutex.h"
#include "lockstep/offload/io/io_engine.h"

namespace lockstep::internal {

// A file that only this process can reach. It has no name, so it vanishes however the process ends.
// Safe from any thread.
class SwapFile : public std::enable_shared_from_this<SwapFile> {
 public:
  // A part of the file, whose disk space is given back when the last user lets go.
  struct Extent {
    std::shared_ptr<SwapFile> file;
    std::int64_t offset;
  };

  // Makes the folder if need be, and warns if it is in RAM.
  static std::shared_ptr<SwapFile> create(const std::filesystem::path& folder,
                                          const AioOptions& options);
  SwapFile(std::filesystem::path folder, const AioOptions& options);

  // Takes the disk space for `bytes` more of extents. Throws, saying how much `purpose` needs,
  // if there is too little.
  void reserve(std::int64_t bytes, std::string_view purpose);
  // Aligned, and full of zeros.
  std::shared_ptr<const Extent> allocate(std::int64_t bytes);
  std::int64_t allocated_bytes() const;

  // Throws if the file has been cut short. A write past the cut would hide that behind zeros.
  const std::shared_ptr<const IoFile>& checked() const;

 private:
  void grow(std::int64_t bytes, std::string_view purpose) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void check_size() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  std::filesystem::path folder_;
  std::shared_ptr<const IoFile> file_;
  mutable Mutex mutex_;
  std::int64_t size_ ABSL_GUARDED_BY(mutex_) = 0;
  std::int64_t next_ ABSL_GUARDED_BY(mutex_) = 0;
  std::int64_t allocated_ ABSL_GUARDED_BY(mutex_) = 0;
  std::int64_t promised_ ABSL_GUARDED_BY(mutex_) = 0;  // Reserved, and not yet allocated.
};

// What an extent of `bytes` takes.
inline std::int64_t extent_bytes(std::int64_t bytes) {
  return (bytes + kIoAlignment - 1) / kIoAlignment * kIoAlignment;
}

}  // namespace lockstep::internal
