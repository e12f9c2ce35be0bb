#include <numeric>
#include <utility>

#include "lockstep/collectives/rendezvous.h"
#include "lockstep/collectives/streams/host_streams.h"
#include "lockstep/collectives/transport/gloo_messenger.h"
#include "lockstep/collectives/transport/pairwise_transport.h"
#include "lockstep/collectives/user_collectives.h"
#include "lockstep/collectives/world_access.h"

namespace lockstep {
namespace internal {
namespace {

// The monitor can name the rank at fault, so its time-out must come before a transport's own.
constexpr auto kTransportPatience = std::chrono::seconds(8);

Runtime::Backend make_backend(const Rendezvous& met, const InitOptions& options, Monitor& monitor) {
  if (options.transport() == TransportKind::kNccl || options.device_type() == c10::kCUDA) {
    throw Error("this build of Lockstep has no CUDA and no NCCL");
  }
  const Placement& placement = met.placement;
  std::shared_ptr<Messenger> messenger;
  if (placement.size > 1) {
    messenger = make_gloo_messenger(met.store, placement.rank, placement.size, met.address,
                                    options.timeout() + kTransportPatience);
  }
  std::vector<int> everyone(placement.size);
  std::iota(everyone.begin(), everyone.end(), 0);
  Runtime::Backend backend;
  backend.transport = make_pairwise_transport(messenger, std::move(everyone), placement.rank);
  backend.streams = make_host_streams(monitor);
  backend.store = std::make_shared<c10::intrusive_ptr<c10d::Store>>(met.store);
  return backend;
}

}  // namespace
}  // namespace internal

World init(const InitOptions& options) {
  if (options.timeout().count() <= 0) throw Error("InitOptions::timeout must be positive");
  internal::Rendezvous met =
      internal::rendezvous(internal::placement_from_environment(), options.timeout());
  auto runtime =
      std::make_shared<internal::Runtime>(met.placement, std::move(met.trees), options.timeout());
  try {
    runtime->attach(internal::make_backend(met, options, runtime->monitor()));
  } catch (...) {
    runtime->monitor().raise(internal::describe_current_exception(runtime->rank()));
  }
  internal::serve_user_collectives(*runtime);
  return internal::WorldAccess::make(std::move(runtime));
}

}  // namespace lockstep
