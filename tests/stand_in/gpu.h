// What a GPU knows of order, without any tensors. Each stream has a vector clock, and so has the
// host. Two uses of the same bytes, of which one writes, are a fault unless the later one's clock
// includes the earlier.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "lockstep/tests/stand_in/stand_in.h"

namespace lockstep::stand_in {

// The default stream, and libtorch's pool.
inline constexpr int kStreamCount = 33;

// For each stream, how much of its work is known to have ended.
using Clock = std::array<std::uint32_t, kStreamCount>;

[[noreturn]] void fault(const std::string& what);

// A device pointer is no address, so the host crashes if it follows one. This converts either way.
char* flip(const void* pointer);

// As in CUDA, each thread starts on GPU 0 and on the default stream.
struct ThreadState {
  int gpu = 0;
  int stream = 0;
};
ThreadState& this_thread();

// The one GPU that a process may use. Its calls concern the calling thread's stream.
class Gpu {
 public:
  // Holds the GPU for one thread.
  class Handle {
   public:
    explicit Handle(Gpu& gpu) : gpu_(gpu), lock_(gpu.mutex_) {}
    Gpu* operator->() const { return &gpu_; }

   private:
    Gpu& gpu_;
    std::scoped_lock<std::recursive_mutex> lock_;
  };
  static Handle get();

  // Any call into CUDA. The first makes a context on that GPU.
  void enter(int gpu);
  std::optional<int> context() const { return context_; }

  // Starts a piece of work, whose uses follow.
  void begin_work();
  void launch();
  void use(std::span<const char> bytes, bool writes, std::string_view user);
  // Pinned memory is in doubt until the host has waited for the copy: what was written reads as
  // NaN, and what was read must not change.
  void leave_in_flight(std::span<char> pinned, bool written);
  // It runs as late as CUDA would allow.
  void call_host(int stream, std::function<void()> function);

  const Clock& clock_of(int stream) const { return streams_.at(stream); }
  Clock clock_of_all() const;
  void make_stream_wait(int stream, const Clock& clock);
  bool host_knows(const Clock& clock) const;
  void make_host_wait(const Clock& clock);

  // As in libtorch's allocator, freed memory goes at once to the stream that allocated it.
  void add_device_memory(std::span<char> bytes);
  void remove_device_memory(const void* data);
  void record_stream(const void* data, int stream);
  std::int64_t allocated_bytes() const { return allocated_bytes_; }

  void add_pinned_memory(std::span<char> bytes);
  // With `is_tracked`, as in libtorch's allocator, the memory outlasts its copies.
  void remove_pinned_memory(const void* data, bool is_tracked);
  bool is_pinned(const void* data);

  Counts& counts() { return counts_; }

 private:
  struct Use {
    std::span<const char> bytes;
    int stream;
    std::uint32_t tick;
    bool writes;
    std::string_view user;

    bool clashes_with(const Use& other) const;
    std::string describe() const;
  };
  struct Block {
    std::size_t size;
    std::optional<int> stream;  // None for pinned memory.
    std::vector<Use> uses{};
    std::vector<int> recorded_streams{};
  };
  struct Flight {
    Use use;
    std::string values;
  };
  struct HostCall {
    int stream;
    Clock clock;
    std::function<void()> function;
  };

  Use use_now(std::span<const char> bytes, bool writes, std::string_view user) const;
  Block* block_of(const void* data);
  void land(const std::function<bool(const Use&)>& has_ended);
  void run_host_calls(const Clock& reached);

  std::recursive_mutex mutex_;
  std::optional<int> context_;
  std::array<Clock, kStreamCount> streams_{};
  Clock host_{};
  std::map<const char*, Block> blocks_;
  std::list<Flight> flights_;
  std::list<HostCall> host_calls_;
  bool in_host_call_ = false;
  std::int64_t allocated_bytes_ = 0;
  Counts counts_;
};

}  // namespace lockstep::stand_in
