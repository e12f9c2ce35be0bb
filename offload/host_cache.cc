#include "lockstep/offload/host_cache.h"

#include <c10/core/CPUAllocator.h>
#include <malloc.h>

#include <algorithm>
#include <array>
#include <map>
#include <set>
#include <utility>

#include "absl/base/no_destructor.h"
#include "absl/container/flat_hash_map.h"
#include "lockstep/collectives/control/mutex.h"
#include "lockstep/offload/memory.h"

namespace lockstep::internal {
namespace {

// malloc reuses smaller blocks well enough.
constexpr std::size_t kSmallestCached = 128 << 10;
// Several optimizers may step in turn, each after different work.
constexpr int kStepsRemembered = 8;
// For the gaps between tensors. With less, a small model would map pages anew in every step.
constexpr std::size_t kLeastSlack = 16 << 20;

std::size_t whole_pages(std::size_t bytes) {
  return (bytes + kPageBytes - 1) / kPageBytes * kPageBytes;
}

// Mapped pages that no tensor has. Neighbours merge, so that any shape can reuse any other's
// memory.
class IdleRuns {
 public:
  std::size_t bytes() const { return bytes_; }

  void add(std::byte* data, std::size_t bytes) {
    if (const auto after = by_address_.find(data + bytes); after != by_address_.end())
      bytes += remove(after->first);
    if (auto before = by_address_.lower_bound(data); before != by_address_.begin()) {
      if (--before; before->first + before->second == data) {
        data = before->first;
        bytes += remove(data);
      }
    }
    by_address_.emplace(data, bytes);
    by_size_.emplace(bytes, data);
    bytes_ += bytes;
  }

  // From the shortest run that has enough. Null if none has.
  std::byte* take(std::size_t bytes) {
    const auto found = by_size_.lower_bound({bytes, nullptr});
    if (found == by_size_.end()) return nullptr;
    std::byte* data = found->second;
    if (const std::size_t rest = remove(data) - bytes; rest > 0) add(data + bytes, rest);
    return data;
  }

  // Short runs go first, as they are of least use.
  void unmap_all_but(std::size_t kept) {
    while (bytes_ > kept) {
      const std::size_t bytes = std::min(by_size_.begin()->first, whole_pages(bytes_ - kept));
      unmap_pages(take(bytes), bytes);
    }
  }

 private:
  std::size_t remove(std::byte* data) {
    const std::size_t bytes = by_address_.extract(data).mapped();
    by_size_.erase({bytes, data});
    bytes_ -= bytes;
    return bytes;
  }

  std::map<std::byte*, std::size_t> by_address_;
  std::set<std::pair<std::size_t, std::byte*>> by_size_;
  std::size_t bytes_ = 0;
};

class HostCache final : public c10::Allocator {
 public:
  static HostCache& instance() {
    static absl::NoDestructor<HostCache> cache;  // Tensors may outlive main.
    return *cache;
  }

  c10::DataPtr allocate(std::size_t bytes) override {
    void* data = bytes < kSmallestCached ? small_->raw_allocate(bytes) : take(whole_pages(bytes));
    return {data, data, &release, c10::kCPU};
  }
  c10::DeleterFnPtr raw_deleter() const override { return &release; }
  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  void age() {
    const MutexLock lock(mutex_);
    std::shift_right(peaks_.begin(), peaks_.end(), 1);
    peaks_.front() = live_bytes_;
    const bool is_unused = std::ranges::max(peaks_) == live_bytes_;
    idle_.unmap_all_but(is_unused ? 0 : limit() - live_bytes_);
  }

  std::size_t idle_bytes() {
    const MutexLock lock(mutex_);
    return idle_.bytes();
  }

 private:
  static void release(void* data) {
    HostCache& cache = instance();
    // Most small blocks are told apart without the lock.
    if (reinterpret_cast<std::uintptr_t>(data) % kPageBytes != 0 || !cache.keep(data)) {
      cache.small_->raw_deallocate(data);
    }
  }

  void* take(std::size_t bytes) {
    const MutexLock lock(mutex_);
    void* data = idle_.take(bytes);
    if (data == nullptr) {
      idle_.unmap_all_but(limit(bytes) - live_bytes_ - bytes);
      data = map_pages(bytes);
    }
    live_.emplace(data, bytes);
    live_bytes_ += bytes;
    peaks_.front() = std::max(peaks_.front(), live_bytes_);
    return data;
  }

  bool keep(void* data) {
    const MutexLock lock(mutex_);
    const auto node = live_.extract(data);
    if (!node) return false;
    live_bytes_ -= node.mapped();
    idle_.add(static_cast<std::byte*>(data), node.mapped());
    return true;
  }

  // Of all that is mapped, once `more` is in use too.
  std::size_t limit(std::size_t more = 0) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const std::size_t peak = std::max(std::ranges::max(peaks_), live_bytes_ + more);
    return peak + std::max(peak / 16, kLeastSlack);
  }

  c10::Allocator* small_ = c10::GetDefaultCPUAllocator();
  Mutex mutex_;
  absl::flat_hash_map<void*, std::size_t> live_ ABSL_GUARDED_BY(mutex_);
  std::size_t live_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  IdleRuns idle_ ABSL_GUARDED_BY(mutex_);
  // The most that was in use in this step, and in each before it.
  std::array<std::size_t, kStepsRemembered + 1> peaks_ ABSL_GUARDED_BY(mutex_){};
};

}  // namespace

void install_host_cache() {
  if (c10::GetCPUAllocator() == c10::GetDefaultCPUAllocator()) {
    c10::SetCPUAllocator(&HostCache::instance());
  }
  // malloc still holds what it was given back, such as a model's unsharded weights, and would now
  // never use it again.
  malloc_trim(0);
}

void age_host_cache() { HostCache::instance().age(); }

std::int64_t host_cache_idle_bytes() {
  return static_cast<std::int64_t>(HostCache::instance().idle_bytes());
}

}  // namespace lockstep::internal
