#include "lockstep/collectives/runtime.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <cstdio>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lockstep/collectives/cuda/cuda.h"
#include "lockstep/collectives/error.h"

namespace lockstep::internal {

Runtime::Lock::Lock(Runtime& runtime) : lock_(runtime.mutex_) {
  if (runtime.device().is_cuda()) on_own_gpu_.reset_device(runtime.device());
}

Runtime::Runtime(Placement placement, Trees trees, std::chrono::milliseconds timeout)
    : placement_(std::move(placement)),
      monitor_(placement_.rank, std::move(trees.monitoring), timeout),
      channel_(placement_.size, std::move(trees.rounds), monitor_, timeline_) {}

Runtime::~Runtime() {
  const bool unwinding = std::uncaught_exceptions() > exceptions_at_start_;
  if (unwinding && !monitor_.failed()) {
    monitor_.fail(absl::StrCat("rank ", rank(), " failed: an exception destroyed its World"));
  }
  std::optional<std::string> unreported = monitor_.unreported_failure();
  try {
    if (!monitor_.failed()) leave_together();
  } catch (const std::exception& error) {
    unreported = error.what();
  }
  // A destructor cannot throw, and this is the last chance to say what went wrong.
  if (unreported && !unwinding) std::fprintf(stderr, "lockstep: %s\n", unreported->c_str());
  monitor_.stop_waking();
  if (backend_.transport) abort_transport();
  sequencer_.remove_all();
  backend_.streams.reset();  // Their tasks use the transport.
}

void Runtime::attach(Backend backend) {
  backend_ = std::move(backend);
  monitor_.on_failure([this] { abort_transport(); });
}

void Runtime::abort_transport() {
  const std::scoped_lock lock(transports_mutex_);
  if (std::exchange(aborted_, true)) return;
  backend_.transport->abort();
  for (const auto& [ranks, group] : groups_) group->abort();
}

Transport& Runtime::group(const std::vector<int>& ranks) {
  if (std::ssize(ranks) == size()) return transport();
  if (const auto found = groups_.find(ranks); found != groups_.end()) return *found->second;
  std::unique_ptr<Transport> made = backend_.make_transport(ranks);
  const std::scoped_lock lock(transports_mutex_);
  if (aborted_) made->abort();
  return *groups_.emplace(ranks, std::move(made)).first->second;
}

void Runtime::check() const {
  monitor_.check();
  if (device().is_cuda() && is_capturing_cuda_graph()) {
    throw Error(
        "Lockstep cannot be used while a CUDA graph is being captured: a replay would skip the "
        "ranks' agreement on each collective, and read parameters from memory that has been "
        "reused");
  }
}

Runtime::Lock Runtime::enter() {
  // For good, as in init(): on a thread that is left on GPU 0, even an event makes a context there.
  if (device().is_cuda()) c10::impl::VirtualGuardImpl(c10::kCUDA).setDevice(device());
  check();
  training_thread_ = std::this_thread::get_id();
  return Lock(*this);
}

Event Runtime::start(const char* label, const at::Tensor& tensor, Collective collective) const {
  if (streams().is_checked()) streams().note("operand", {.writes = {tensor}});
  streams().follow(Stream::kReduce, Stream::kCompute, Edge::kOperandReady);
  streams().run(Stream::kReduce, label, {.writes = {tensor}},
                [collective = std::move(collective)] { collective(Stream::kReduce); });
  return streams().record(Stream::kReduce);
}

void Runtime::finish(const Event& event) const {
  streams().wait(Stream::kCompute, event, Edge::kResultReady);
}

void Runtime::leave_together() {
  const Lock lock(*this);
  sequencer_.exit();
  streams().drain();
  channel_.barrier("the end of the program");
  monitor_.stop_waking();
  sequencer_.remove_all();
  backend_.streams.reset();
  groups_.clear();
  backend_.transport.reset();
  backend_.make_transport = nullptr;
  // Rank 0's store outlives every transport.
  channel_.barrier("the end of the program");
  backend_.store.reset();
}

}  // namespace lockstep::internal
