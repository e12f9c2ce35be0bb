#include "lockstep/fsdp/libtorch/backward_listener.h"

#include <ATen/record_function.h>
#include <vector>

#include "absl/base/no_destructor.h"
#include "lockstep/collectives/control/mutex.h"
#include "lockstep/fsdp/libtorch/autograd_bridge.h"

namespace lockstep::internal {
namespace {

std::unique_ptr<at::ObserverContext> before_node(const at::RecordFunction& node);

struct Listeners {
  Listeners() {
    at::addGlobalCallback(
        at::RecordFunctionCallback(before_node).scopes({at::RecordScope::BACKWARD_FUNCTION}));
  }

  Mutex mutex;
  std::vector<std::weak_ptr<BackwardListener>> list ABSL_GUARDED_BY(mutex);
};

Listeners& listeners() {
  static absl::NoDestructor<Listeners> instance;
  return *instance;
}

std::unique_ptr<at::ObserverContext> before_node(const at::RecordFunction& node) {
  thread_local std::optional<int> last_task;
  const std::optional<int> task = current_graph_task();
  if (std::exchange(last_task, task) == task || !task || has_chosen_inputs()) return nullptr;
  Listeners& all = listeners();
  MutexLock lock(all.mutex);
  const auto list = all.list;
  lock.unlock();
  for (const auto& each : list) {
    if (const std::shared_ptr<BackwardListener> listener = each.lock())
      listener->notice(node.forwardThreadId(), *task);
  }
  return nullptr;
}

}  // namespace

std::shared_ptr<BackwardListener> BackwardListener::start(std::function<void()> hear) {
  auto listener = std::make_shared<BackwardListener>(std::move(hear));
  Listeners& all = listeners();
  const MutexLock lock(all.mutex);
  std::erase_if(all.list, [](const auto& each) { return each.expired(); });
  all.list.push_back(listener);
  return listener;
}

void BackwardListener::follow_this_thread() { thread_ = at::RecordFunction::currentThreadId(); }

// A nested task has a higher number than the one that goes on after it.
void BackwardListener::notice(std::uint64_t thread, int task) {
  if (thread != thread_ || task <= last_task_) return;
  last_task_ = task;
  hear_();
}

}  // namespace lockstep::internal
