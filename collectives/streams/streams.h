// One engine serves CPU and CUDA by speaking only of streams and events. On CUDA they are CUDA's.
// On CPU the compute stream is the calling thread and the others are worker threads, so the same
// ordering logic really runs asynchronously.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

namespace lockstep::internal {

enum class Stream : std::uint8_t {
  kCompute,  // The user's operators and the optimizer.
  kGather,   // Parameters come in while the unit before them computes.
  kReduce,   // Gradients go out without holding up the next gather. Meetings' data goes here too.
  kFetch,    // Offloaded values come to the device while earlier ones are gathered.
  kStore,    // They go back, after a reduce or a step, without holding up the next fetch.
  kTeam,     // Teammates exchange activations, which compute is waiting for.
  // Between a pipeline's stages. Any of the four may wait for a neighbour while another goes on.
  kSendForward,
  kReceiveForward,
  kSendBackward,
  kReceiveBackward,
};

inline constexpr std::array kSideStreams{
    Stream::kGather,         Stream::kReduce,       Stream::kFetch,
    Stream::kStore,          Stream::kTeam,         Stream::kSendForward,
    Stream::kReceiveForward, Stream::kSendBackward, Stream::kReceiveBackward};
inline constexpr std::size_t kStreamCount = kSideStreams.size() + 1;

// Why one stream waits for another. Tests remove each kind, to show that the checker notices.
enum class Edge : std::uint8_t {
  kShardWritten,   // A gather reads the shard that a step wrote.
  kShardRead,      // A step overwrites the shard that a gather reads.
  kGathered,       // An operator reads gathered parameters.
  kGradientReady,  // A reduce reads the gradients that backward wrote.
  kReduced,        // A step reads reduced gradients.
  kBufferReused,   // A pooled buffer gets a new user.
  kBufferFreed,    // A pooled buffer goes back to the allocator.
  kOperandReady,   // A meeting's collective reads what was computed.
  kFetched,        // A gather or a step reads what came from the host or a file.
  kStoreReady,     // What a reduce or a step wrote goes back there.
  kResultReady,    // Computation goes on with a meeting's result.
};
inline constexpr std::size_t kEdgeCount = static_cast<std::size_t>(Edge::kResultReady) + 1;

class EventState {
 public:
  virtual ~EventState() = default;
};
// A point in a stream's work. Null stands for one that is long past.
using Event = std::shared_ptr<EventState>;

// The memory that a task touches.
struct Uses {
  std::vector<at::Tensor> reads{};
  std::vector<at::Tensor> writes{};
};

// One thread at a time. Work on a stream runs in order; streams are ordered by events alone.
//
// On CUDA a task only enqueues kernels, so whoever owns a tensor that crosses streams holds it
// until the compute stream has waited for its last use.
class Streams {
 public:
  using Task = std::function<void()>;

  virtual ~Streams() = default;

  // Runs `task` below autograd. If it throws on a stream other than compute, the world fails.
  virtual void run(Stream stream, const char* label, const Uses& uses, Task task) = 0;
  // From a task on `stream`, other than compute. Runs `work` on the host, in that stream's order,
  // and does not hold up the thread that launches. `work` must not use the device.
  virtual void call_host(Stream stream, Task work) = 0;
  virtual Event record(Stream stream) = 0;
  // Later work on `stream` starts after `event`.
  virtual void wait(Stream stream, const Event& event, Edge edge) = 0;
  // Call it before an operator. If the caller has moved to another stream, that one becomes the
  // compute stream, and follows the one before.
  virtual void follow_caller() {}
  // Blocks the host until all work so far has ended.
  virtual void drain() = 0;

  // For the stream-order checker, which must also hear of what does not go through run().
  virtual bool is_checked() const { return false; }
  void note(const char* label, const Uses& uses) {
    run(Stream::kCompute, label, uses, [] {});
  }
  // Returns the event that the next user of the buffer must wait for.
  virtual Event note_released(const at::Tensor& /*buffer*/, Stream /*stream*/, Event last_use) {
    return last_use;
  }

  // Later work on `stream` starts after all that `earlier` has been given so far.
  void follow(Stream stream, Stream earlier, Edge edge) { wait(stream, record(earlier), edge); }
};

}  // namespace lockstep::internal
