#include "lockstep/collectives/init.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "lockstep/collectives/control/abandon.h"
#include "lockstep/collectives/control/message.h"
#include "lockstep/collectives/device_choice.h"
#include "lockstep/collectives/launch/rendezvous.h"
#include "lockstep/collectives/streams/device_streams.h"
#include "lockstep/collectives/streams/host_streams.h"
#include "lockstep/collectives/streams/timed_streams.h"
#include "lockstep/collectives/transport/gloo_messenger.h"
#include "lockstep/collectives/transport/host_routes.h"
#include "lockstep/collectives/transport/pairwise_transport.h"
#include "lockstep/collectives/transport/shared_segment.h"
#include "lockstep/collectives/transport/shm_transport.h"
#include "lockstep/collectives/transport/staged_transport.h"
#include "lockstep/collectives/user_collectives.h"
#include "lockstep/collectives/world_access.h"

namespace lockstep {
namespace internal {
namespace {

// The monitor can name the rank at fault, so its time-out must come before a transport's own.
constexpr auto kTransportPatience = std::chrono::seconds(8);

DeviceChoice agree_on_device(Runtime& runtime, const InitOptions& options) {
  // Asking for GPUs starts the driver, which a program that wants the CPU need not pay for.
  const Gpus gpus = options.device_type() == c10::kCPU ? Gpus() : find_gpus();
  DeviceChoice choice = choose_device(options, runtime.placement(), gpus);
  const std::string first = runtime.channel().any(choice.describe(), "init()");
  if (first != choice.describe()) {
    throw Error(absl::StrCat("it would use ", choice.describe(), ", but rank 0 uses ", first));
  }
  runtime.channel().barrier("init()");
  if (!choice.warning.empty() && runtime.placement().local_rank == 0) {
    TORCH_WARN(choice.warning);
  }
  return choice;
}

// Ranks count as neighbours only if the launcher and their addresses both say so.
std::string host_name(const Rendezvous& met) {
  const Placement& placement = met.placement;
  if (placement.local_size == placement.size) return "";
  return absl::StrCat(met.address, " ", placement.rank - std::max(placement.local_rank, 0));
}

// Collective. Null if this host's ranks are to use something else.
std::shared_ptr<Mailboxes> open_mailboxes(Runtime& runtime, const std::vector<int>& neighbours,
                                          TransportKind kind, std::chrono::milliseconds timeout) {
  const bool insists = kind == TransportKind::kSharedMemory;
  if (!insists && kind != TransportKind::kAuto) return nullptr;
  const auto count = static_cast<int>(neighbours.size());
  if (insists && count < runtime.size())
    throw Error("the shared-memory transport needs all ranks on one host");
  SharedSegment segment = share_memory(runtime.channel(), neighbours.front(),
                                       count > 1 ? Mailboxes::bytes_for(count) : 0, "init()");
  if (segment.memory) {
    const auto place = std::ranges::find(neighbours, runtime.rank()) - neighbours.begin();
    return std::make_shared<Mailboxes>(std::move(segment.memory), place, count, timeout);
  }
  if (segment.why_none.empty()) return nullptr;
  if (insists) runtime.monitor().raise(segment.why_none);
  if (runtime.rank() == 0) {
    TORCH_WARN("using Gloo, which is slower than shared memory, since ", segment.why_none);
  }
  return nullptr;
}

// Collective. Gloo does not notice that a rank has gone while it connects, but the monitor does.
std::shared_ptr<Messenger> connect_gloo(const Rendezvous& met, Monitor& monitor) {
  const Monitor::Waiting waiting(monitor);
  const Deadline deadline = Clock::now() + monitor.timeout();
  auto connected = call_or_abandon(
      [store = c10::make_intrusive<c10d::PrefixStore>("gloo", met.store), placement = met.placement,
       address = met.address, timeout = monitor.timeout() + kTransportPatience] {
        return make_gloo_messenger(store, placement.rank, placement.size, address, timeout);
      },
      [&] { return monitor.failed() || Clock::now() > deadline; });
  if (!connected) monitor.raise_timeout("Gloo to connect");
  try {
    return connected->get();
  } catch (const std::exception& error) {
    monitor.fail_with_symptom(
        absl::StrCat("Gloo cannot connect rank ", monitor.rank(), ": ", message_of(error)));
    monitor.check();
    throw;
  }
}

using TransportFactory = decltype(Runtime::Backend::make_transport);

TransportFactory transport_factory(const Rendezvous& met, const DeviceChoice& choice,
                                   Runtime& runtime) {
  Monitor& monitor = runtime.monitor();
  const auto timeout = monitor.timeout() + kTransportPatience;
  const auto within = [store = met.store](const std::string& prefix) {
    return c10::make_intrusive<c10d::PrefixStore>(prefix, store);
  };
  const bool uses_nccl = choice.transport == TransportKind::kNccl;
  HostRoutes routes{.rank = runtime.rank()};
  if (!uses_nccl && runtime.size() > 1) {
    routes.hosts = find_hosts(runtime.channel(), host_name(met));
    const std::vector<int> neighbours = routes.neighbours();
    routes.mailboxes = open_mailboxes(runtime, neighbours, choice.transport, timeout);
    // Gloo connects every pair of ranks once, and all groups share those connections.
    if (!routes.mailboxes || std::ssize(neighbours) < runtime.size())
      routes.messenger = connect_gloo(met, monitor);
  }
  return [=, device = choice.device, &monitor](const std::vector<int>& ranks,
                                               const std::string& purpose) {
    const auto place = static_cast<int>(std::ranges::find(ranks, monitor.rank()) - ranks.begin());
    if (ranks.size() == 1) return make_pairwise_transport(nullptr, {ranks[0]}, 0);
    if (uses_nccl) {
      return make_nccl_transport(
          within(absl::StrCat("nccl/", purpose, "/", absl::StrJoin(ranks, ","))), place,
          static_cast<int>(ranks.size()), device, timeout, monitor);
    }
    std::unique_ptr<Transport> host = routes.transport_for(ranks);
    return device.is_cpu() ? std::move(host) : make_staged_transport(std::move(host));
  };
}

Runtime::Backend make_backend(const Rendezvous& met, const DeviceChoice& choice, Runtime& runtime) {
  Runtime::Backend backend;
  backend.device = choice.device;
  backend.store = std::make_shared<c10::intrusive_ptr<c10d::Store>>(met.store);
  if (choice.device.is_cuda()) c10::impl::VirtualGuardImpl(c10::kCUDA).setDevice(choice.device);
  backend.make_transport = transport_factory(met, choice, runtime);
  backend.transport = backend.make_transport(first_ranks(met.placement.size), "world");
  backend.streams = make_timed_streams(choice.device.is_cpu()
                                           ? make_host_streams(runtime.monitor())
                                           : make_device_streams(choice.device, runtime.monitor()),
                                       runtime.timeline());
  if (!choice.device.is_cpu()) backend.host_streams = make_host_streams(runtime.monitor());
  return backend;
}

std::chrono::milliseconds timeout_of(const InitOptions& options) {
  if (options.timeout().count() <= 0) throw Error("InitOptions::timeout must be positive");
  // So that "never" does not overflow a deadline.
  return std::min<std::chrono::milliseconds>(options.timeout(), std::chrono::days(365));
}

World make_world(Rendezvous met, const InitOptions& options,
                 const std::function<void(Runtime::Backend&)>& adapt) {
  auto runtime = std::make_shared<Runtime>(met.placement, met.address, std::move(met.trees),
                                           timeout_of(options));
  try {
    Runtime::Backend backend = make_backend(met, agree_on_device(*runtime, options), *runtime);
    if (adapt) adapt(backend);
    runtime->attach(std::move(backend));
  } catch (...) {
    runtime->monitor().raise(describe_current_exception(runtime->rank()));
  }
  serve_user_collectives(*runtime);
  return WorldAccess::make(std::move(runtime));
}

}  // namespace

World init(const InitOptions& options, const std::function<void(Runtime::Backend&)>& adapt) {
  return make_world(rendezvous(placement_from_environment(), timeout_of(options)), options, adapt);
}

}  // namespace internal

World init(const InitOptions& options) { return internal::init(options, nullptr); }

World init(int rank, int size, const c10::intrusive_ptr<c10d::Store>& store,
           const InitOptions& options) {
  return internal::make_world(
      internal::rendezvous(rank, size, store, internal::timeout_of(options)), options, nullptr);
}

}  // namespace lockstep
