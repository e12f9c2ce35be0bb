#include "lockstep/tests/stand_in/gpu.h"

#include <algorithm>
#include <bit>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <utility>

#include "absl/base/no_destructor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace lockstep::stand_in {
namespace {

void learn(Clock& clock, const Clock& other) {
  for (int i = 0; i < kStreamCount; ++i) clock[i] = std::max(clock[i], other[i]);
}

bool covers(std::span<const char> outer, std::span<const char> inner) {
  return outer.data() <= inner.data() && inner.data() + inner.size() <= outer.data() + outer.size();
}

[[gnu::destructor]] void write_counts() {
  const char* path = std::getenv("STAND_IN_COUNTS");
  if (path == nullptr) return;
  const Counts all = counts();
  std::ofstream(path, std::ios::app) << absl::StrFormat(
      R"({"launches": %d, "host_waits": %d, "drains": %d, "bus_bytes": %d, )"
      R"("peak_bytes": %d, "pairs_connected": %d})"
      "\n",
      all.launches, all.host_waits, all.drains, all.bus_bytes, all.peak_bytes, all.pairs_connected);
}

}  // namespace

Counts counts() { return Gpu::get()->counts(); }

void fault(const std::string& what) {
  std::fprintf(stderr, "stand-in GPU: %s\n", what.c_str());
  std::abort();
}

char* flip(const void* pointer) {
  constexpr std::uintptr_t kUnaddressable = std::uintptr_t{1} << 62;
  if (pointer == nullptr) return nullptr;
  return std::bit_cast<char*>(std::bit_cast<std::uintptr_t>(pointer) ^ kUnaddressable);
}

ThreadState& this_thread() {
  thread_local ThreadState state;
  return state;
}

bool Gpu::Use::clashes_with(const Use& other) const {
  return (writes || other.writes) && bytes.data() < other.bytes.data() + other.bytes.size() &&
         other.bytes.data() < bytes.data() + bytes.size();
}

std::string Gpu::Use::describe() const {
  return absl::StrCat(writes ? "a write" : "a read", " by ", user, " on stream ", stream);
}

Gpu::Handle Gpu::get() {
  static absl::NoDestructor<Gpu> gpu;  // Tensors may outlive main.
  return Handle(*gpu);
}

void Gpu::enter(int gpu) {
  if (in_host_call_) fault("a host function calls CUDA");
  if (context_.value_or(gpu) != gpu) {
    fault(absl::StrCat("a process that uses GPU ", *context_, " makes a context on GPU ", gpu));
  }
  context_ = gpu;
}

void Gpu::begin_work() {
  if (in_host_call_) fault("a host function calls CUDA");
  const int stream = this_thread().stream;
  learn(streams_[stream], host_);
  run_host_calls(streams_[stream]);
  ++streams_[stream][stream];
}

void Gpu::launch() {
  begin_work();
  ++counts_.launches;
}

Gpu::Use Gpu::use_now(std::span<const char> bytes, bool writes, std::string_view user) const {
  const int stream = this_thread().stream;
  return {bytes, stream, streams_[stream][stream], writes, user};
}

void Gpu::use(std::span<const char> bytes, bool writes, std::string_view user) {
  const Use now = use_now(bytes, writes, user);
  Block* block = block_of(bytes.data());
  if (block == nullptr) fault(now.describe() + " is of memory that has been freed");
  std::erase_if(block->uses, [&](const Use& old) {
    if (old.clashes_with(now) && old.tick > streams_[now.stream][old.stream]) {
      fault(absl::StrCat("no event orders ", now.describe(), " after ", old.describe()));
    }
    const bool is_superseded =
        covers(now.bytes, old.bytes) && (writes || (!old.writes && old.stream == now.stream));
    return is_superseded || old.tick <= host_[old.stream];
  });
  block->uses.push_back(now);
  if (!block->stream) land([&](const Use& copy) { return copy.clashes_with(now); });
}

void Gpu::leave_in_flight(std::span<char> pinned, bool written) {
  flights_.push_back({use_now(pinned, written, "a copy"), {pinned.begin(), pinned.end()}});
  // All bits set is a NaN in every floating-point type.
  if (written) std::ranges::fill(pinned, '\xff');
}

void Gpu::land(const std::function<bool(const Use&)>& has_ended) {
  flights_.remove_if([&](const Flight& flight) {
    if (!has_ended(flight.use)) return false;
    if (flight.use.writes) {
      std::ranges::copy(flight.values, const_cast<char*>(flight.use.bytes.data()));
    } else if (!std::ranges::equal(flight.values, flight.use.bytes)) {
      fault("the host changed the source of a copy that had not ended");
    }
    return true;
  });
}

void Gpu::call_host(int stream, std::function<void()> function) {
  learn(streams_[stream], host_);
  ++streams_[stream][stream];
  host_calls_.push_back({stream, streams_[stream], std::move(function)});
}

void Gpu::run_host_calls(const Clock& reached) {
  host_calls_.remove_if([&](const HostCall& call) {
    if (call.clock[call.stream] > reached[call.stream]) return false;
    land([&](const Use& copy) { return copy.tick <= call.clock[copy.stream]; });
    in_host_call_ = true;
    call.function();
    in_host_call_ = false;
    return true;
  });
}

Clock Gpu::clock_of_all() const {
  Clock all{};
  for (const Clock& clock : streams_) learn(all, clock);
  return all;
}

void Gpu::make_stream_wait(int stream, const Clock& clock) { learn(streams_.at(stream), clock); }

bool Gpu::host_knows(const Clock& clock) const {
  return std::ranges::equal(clock, host_, std::less_equal());
}

void Gpu::make_host_wait(const Clock& clock) {
  if (host_knows(clock)) return;
  ++counts_.host_waits;
  const std::uint32_t latest = streams_[0][0];
  if (host_[0] < latest && clock[0] == latest) ++counts_.drains;
  learn(host_, clock);
  run_host_calls(host_);
  land([this](const Use& copy) { return copy.tick <= host_[copy.stream]; });
}

void Gpu::add_device_memory(std::span<char> bytes) {
  blocks_[bytes.data()] = {bytes.size(), this_thread().stream};
  allocated_bytes_ += std::ssize(bytes);
  counts_.peak_bytes = std::max(counts_.peak_bytes, allocated_bytes_);
}

void Gpu::remove_device_memory(const void* data) {
  const Block block = std::move(blocks_.extract(static_cast<const char*>(data)).mapped());
  const int owner = block.stream.value();
  for (const Use& use : block.uses) {
    if (use.tick > std::max(streams_[owner][use.stream], host_[use.stream]) &&
        std::ranges::count(block.recorded_streams, use.stream) == 0) {
      fault(absl::StrCat("no event orders a free on stream ", owner, " after ", use.describe()));
    }
  }
  allocated_bytes_ -= static_cast<std::int64_t>(block.size);
}

void Gpu::record_stream(const void* data, int stream) {
  if (Block* block = block_of(data)) block->recorded_streams.push_back(stream);
}

void Gpu::add_pinned_memory(std::span<char> bytes) { blocks_[bytes.data()] = {bytes.size(), {}}; }

void Gpu::remove_pinned_memory(const void* data, bool is_tracked) {
  const Block* block = block_of(data);
  land([&](const Use& copy) {
    if (block_of(copy.bytes.data()) != block) return false;
    if (!is_tracked) fault("memory is unpinned while a copy uses it");
    return true;
  });
  blocks_.erase(static_cast<const char*>(data));
}

bool Gpu::is_pinned(const void* data) {
  const Block* block = block_of(data);
  return block != nullptr && !block->stream;
}

Gpu::Block* Gpu::block_of(const void* data) {
  const auto* byte = static_cast<const char*>(data);
  auto found = blocks_.upper_bound(byte);
  if (found == blocks_.begin()) return nullptr;
  --found;
  return byte < found->first + found->second.size ? &found->second : nullptr;
}

}  // namespace lockstep::stand_in
