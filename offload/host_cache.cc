#include "lockstep/offload/host_cache.h"

#include <c10/core/CPUAllocator.h>
#include <malloc.h>

#include <algorithm>
#include <bit>
#include <list>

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

// Sixteen sizes for each doubling, so that tensors of slightly varying shape share blocks.
std::size_t size_class(std::size_t bytes) {
  const std::size_t step = std::bit_floor(bytes) / 16;
  return (bytes + step - 1) / step * step;
}

class HostCache final : public c10::Allocator {
 public:
  static HostCache& instance() {
    static absl::NoDestructor<HostCache> cache;  // Tensors may outlive main.
    return *cache;
  }

  c10::DataPtr allocate(std::size_t bytes) override {
    void* data = bytes < kSmallestCached ? small_->raw_allocate(bytes) : take(size_class(bytes));
    return {data, data, &release, c10::kCPU};
  }
  c10::DeleterFnPtr raw_deleter() const override { return &release; }
  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  void age() {
    const MutexLock lock(mutex_);
    ++step_;
    while (!idle_.empty() && idle_.front().step + kStepsRemembered < step_) free_oldest();
    peak_ = std::min(peak_, live_bytes_ + idle_bytes_);
  }

  std::size_t idle_bytes() {
    const MutexLock lock(mutex_);
    return idle_bytes_;
  }

 private:
  struct Block {
    void* data;
    std::size_t bytes;
    std::int64_t step;  // When it was released.
  };

  static void release(void* data) {
    HostCache& cache = instance();
    // Most small blocks are told apart without the lock.
    if (reinterpret_cast<std::uintptr_t>(data) % kPageBytes != 0 || !cache.keep(data)) {
      cache.small_->raw_deallocate(data);
    }
  }

  void* take(std::size_t bytes) {
    const MutexLock lock(mutex_);
    void* data = nullptr;
    // The latest is the likeliest to be in the processor's cache.
    if (auto found = by_size_.find(bytes); found != by_size_.end()) {
      data = found->second.back()->data;
      idle_.erase(found->second.back());
      found->second.pop_back();
      if (found->second.empty()) by_size_.erase(found);
      idle_bytes_ -= bytes;
    } else {
      const std::size_t peak = std::max(peak_, live_bytes_ + bytes);
      while (live_bytes_ + idle_bytes_ + bytes > peak + (peak / 4)) free_oldest();
      data = map_pages(bytes);
    }
    live_.emplace(data, bytes);
    live_bytes_ += bytes;
    peak_ = std::max(peak_, live_bytes_);
    return data;
  }

  bool keep(void* data) {
    const MutexLock lock(mutex_);
    const auto node = live_.extract(data);
    if (!node) return false;
    const std::size_t bytes = node.mapped();
    live_bytes_ -= bytes;
    idle_bytes_ += bytes;
    by_size_[bytes].push_back(idle_.insert(idle_.end(), {data, bytes, step_}));
    return true;
  }

  void free_oldest() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const Block block = idle_.front();
    const auto same_size = by_size_.find(block.bytes);
    same_size->second.pop_front();
    if (same_size->second.empty()) by_size_.erase(same_size);
    idle_.pop_front();
    idle_bytes_ -= block.bytes;
    unmap_pages(block.data, block.bytes);
  }

  c10::Allocator* small_ = c10::GetDefaultCPUAllocator();
  Mutex mutex_;
  absl::flat_hash_map<void*, std::size_t> live_ ABSL_GUARDED_BY(mutex_);
  // Both in the order of release.
  std::list<Block> idle_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<std::size_t, std::list<std::list<Block>::iterator>> by_size_
      ABSL_GUARDED_BY(mutex_);
  std::size_t live_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  std::size_t idle_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  std::size_t peak_ ABSL_GUARDED_BY(mutex_) = 0;
  std::int64_t step_ ABSL_GUARDED_BY(mutex_) = 0;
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
