#include "lockstep/collectives/init.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <numeric>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lockstep/collectives/device_choice.h"
#include "lockstep/collectives/rendezvous.h"
#include "lockstep/collectives/streams/device_streams.h"
#include "lockstep/collectives/streams/host_streams.h"
#include "lockstep/collectives/transport/gloo_messenger.h"
#include "lockstep/collectives/transport/pairwise_transport.h"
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
  if (!choice.warning.empty() && runtime.placement().local_rank == 0) TORCH_WARN(choice.warning);
  return choice;
}

std::unique_ptr<Transport> make_transport(const Rendezvous& met, const DeviceChoice& choice,
                                          Monitor& monitor) {
  const int rank = met.placement.rank;
  const int size = met.placement.size;
  std::vector<int> everyone(size);
  std::iota(everyone.begin(), everyone.end(), 0);
  if (size == 1) return make_pairwise_transport(nullptr, everyone, rank);

  const auto store = c10::make_intrusive<c10d::PrefixStore>("transport", met.store);
  const auto timeout = monitor.timeout() + kTransportPatience;
  if (choice.transport == TransportKind::kNccl) {
    return make_nccl_transport(store, rank, size, choice.device, timeout, monitor);
  }
  std::unique_ptr<Transport> gloo = make_pairwise_transport(
      make_gloo_messenger(store, rank, size, met.address, timeout), everyone, rank);
  return choice.device.is_cpu() ? std::move(gloo) : make_staged_transport(std::move(gloo));
}

Runtime::Backend make_backend(const Rendezvous& met, const DeviceChoice& choice, Monitor& monitor) {
  Runtime::Backend backend;
  backend.device = choice.device;
  backend.store = std::make_shared<c10::intrusive_ptr<c10d::Store>>(met.store);
  if (choice.device.is_cuda()) c10::impl::VirtualGuardImpl(c10::kCUDA).setDevice(choice.device);
  backend.transport = make_transport(met, choice, monitor);
  backend.streams = choice.device.is_cpu() ? make_host_streams(monitor)
                                           : make_device_streams(choice.device, monitor);
  return backend;
}

}  // namespace

World init(const InitOptions& options, const std::function<void(Runtime::Backend&)>& adapt) {
  if (options.timeout().count() <= 0) throw Error("InitOptions::timeout must be positive");
  Rendezvous met = rendezvous(placement_from_environment(), options.timeout());
  auto runtime = std::make_shared<Runtime>(met.placement, std::move(met.trees), options.timeout());
  try {
    Runtime::Backend backend =
        make_backend(met, agree_on_device(*runtime, options), runtime->monitor());
    if (adapt) adapt(backend);
    runtime->attach(std::move(backend));
  } catch (...) {
    runtime->monitor().raise(describe_current_exception(runtime->rank()));
  }
  serve_user_collectives(*runtime);
  return WorldAccess::make(std::move(runtime));
}

}  // namespace internal

World init(const InitOptions& options) { return internal::init(options, nullptr); }

}  // namespace lockstep
