#include "lockstep/collectives/runtime.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <utility>

#include <algorithm>
#include "absl/strings/str_cat.h"
#include "lockstep/collectives/control/exit_status.h"
#include "lockstep/collectives/control/message.h"
#include "lockstep/collectives/cuda/cuda.h"
#include "lockstep/collectives/error.h"
#include "lockstep/collectives/network/wire.h"

namespace lockstep::internal {

Runtime::Lock::Lock(Runtime& runtime) : lock_(runtime.mutex_) {
  if (runtime.device().is_cuda()) on_own_gpu_.reset_device(runtime.device());
}

Runtime::Runtime(Placement placement, std::string address, Trees trees,
                 std::chrono::milliseconds timeout)
    : placement_(std::move(placement)),
      address_(std::move(address)),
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
    unreported = message_of(error);
  }
  // A destructor cannot throw, and this is the last chance to say what went wrong.
  if (unreported && !unwinding) report_at_last(unreported->c_str());
  monitor_.stop_waking();
  if (backend_.transport) abort_transport();
  sequencer_.remove_all();
  backend_.host_streams.reset();
  backend_.streams.reset();  // Their tasks use the transport.
}

void Runtime::attach(Backend backend) {
  backend_ = std::move(backend);
  monitor_.on_failure([this] { abort_transport(); });
}

void Runtime::abort_transport() {
  const MutexLock lock(transports_mutex_);
  if (std::exchange(aborted_, true)) return;
  backend_.transport->abort();
  for (const auto& [ranks, group] : groups_) group->abort();
}

Transport& Runtime::group(const std::vector<int>& ranks) {
  if (std::ssize(ranks) == size() && std::ranges::is_sorted(ranks)) return transport();
  return group_for("group", ranks);
}

Transport& Runtime::group_for(const std::string& purpose, const std::vector<int>& ranks) {
  MutexLock lock(transports_mutex_);
  if (const auto found = groups_.find({ranks, purpose}); found != groups_.end())
    return *found->second;
  lock.unlock();
  std::unique_ptr<Transport> made = backend_.make_transport(ranks, purpose);
  lock.lock();
  if (aborted_) made->abort();
  return *groups_.emplace(std::pair(ranks, purpose), std::move(made)).first->second;
}

TreeLinks Runtime::connect_part(const std::vector<int>& ranks) {
  const auto directory = [this](const std::string& entry, std::optional<int> parent) {
    const std::string all =
        channel_.concatenate(entry.empty() ? "" : encode(rank(), entry), "connecting ranks");
    std::map<int, std::string> entries;
    for (WireReader reader(all); !reader.is_at_end();) reader.read(entries[reader.next<int>()]);
    return parent ? entries.at(*parent) : "";
  };
  return std::move(connect_trees(1, ranks, rank(), address_, directory,
                                 Clock::now() + monitor_.timeout(), monitor_.failure_fd())
                       .front());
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

Runtime::Lock Runtime::enter() ABSL_NO_THREAD_SAFETY_ANALYSIS {
  // For good, as in init(): on a thread that is left on GPU 0, even an event makes a context there.
  if (device().is_cuda()) c10::impl::VirtualGuardImpl(c10::kCUDA).setDevice(device());
  check();
  training_thread_ = std::this_thread::get_id();
  return Lock(*this);
}

Event Runtime::start(const char* label, at::TensorList operands, Collective collective,
                     Stream stream) const {
  if (streams().is_checked()) streams().note("operand", {.writes = operands.vec()});
  streams().follow(stream, Stream::kCompute, Edge::kOperandReady);
  streams().run(stream, label, {.writes = operands.vec()},
                [collective = std::move(collective), stream] { collective(stream); });
  return streams().record(stream);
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
  MutexLock transports(transports_mutex_);
  auto groups = std::exchange(groups_, {});
  transports.unlock();
  // Shutting one down is collective, so all ranks take them in one order.
  while (!groups.empty()) groups.erase(groups.begin());
  backend_.transport.reset();
  backend_.make_transport = nullptr;
  // Rank 0's store outlives every transport.
  channel_.barrier("the end of the program");
  backend_.store.reset();
}

}  // namespace lockstep::internal
