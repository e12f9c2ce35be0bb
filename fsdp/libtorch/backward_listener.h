#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <utility>

namespace lockstep::internal {

// Hears of each whole backward() of a graph that one thread has built, even one that reaches no
// sharded parameter. autograd::grad does not count.
class BackwardListener {
 public:
  // `hear` runs before the backward's first node, maybe on a thread of autograd's. It must not
  // communicate.
  static std::shared_ptr<BackwardListener> start(std::function<void()> hear);

  explicit BackwardListener(std::function<void()> hear) : hear_(std::move(hear)) {
    follow_this_thread();
  }

  void follow_this_thread();
  // A node that `thread` built is about to run in `task`.
  void notice(std::uint64_t thread, int task);

 private:
  std::function<void()> hear_;
  std::atomic<std::uint64_t> thread_ = 0;
  std::atomic<int> last_task_ = -1;
};

}  // namespace lockstep::internal
