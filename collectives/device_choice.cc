#include "lockstep/collectives/device_choice.h"

#include <array>
#include <cstdlib>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "lockstep/collectives/error.h"

namespace lockstep::internal {
namespace {

c10::DeviceType choose_type(const InitOptions& options, const Gpus& gpus) {
  const bool wants_nccl = options.transport() == TransportKind::kNccl;
  const c10::DeviceType type = options.device_type().value_or(
      wants_nccl || gpus.count > 0 || gpus.broken ? c10::kCUDA : c10::kCPU);
  if (type != c10::kCPU && type != c10::kCUDA) {
    throw Error(absl::StrCat("Lockstep runs on CPU and CUDA, not on ", c10::DeviceTypeName(type)));
  }
  if (type == c10::kCPU && wants_nccl) throw Error("NCCL cannot be used on the CPU");
  if (type == c10::kCUDA && gpus.count == 0) {
    throw Error(absl::StrCat(wants_nccl ? "NCCL needs a GPU, but " : "no GPU can be used: ",
                             gpus.why_none));
  }
  return type;
}

}  // namespace

std::string DeviceChoice::describe() const {
  constexpr std::array kTransports{"shared memory or Gloo", "Gloo", "NCCL", "shared memory"};
  return absl::StrCat(device.is_cuda() ? "CUDA" : "the CPU", " with ",
                      kTransports.at(static_cast<std::size_t>(transport)));
}

DeviceChoice choose_device(const InitOptions& options, const Placement& placement,
                           const Gpus& gpus) {
  if (choose_type(options, gpus) == c10::kCPU) return {c10::kCPU, options.transport()};

  const bool may_share = options.transport() == TransportKind::kGloo ||
                         options.transport() == TransportKind::kSharedMemory;
  // If two ranks were shown the same one, NCCL says so.
  const bool is_bound = placement.may_bind_gpus && gpus.count == 1;
  if (!may_share && !is_bound && placement.local_rank >= gpus.count) {
    throw Error(absl::StrCat(
        "there are more ranks than GPUs: local rank ", placement.local_rank, " of ",
        placement.local_size, " sees ", gpus.count, gpus.count == 1 ? " GPU" : " GPUs",
        ". Start one rank per GPU, or let ranks share one with the Gloo transport. If each rank is "
        "shown only its own GPU, set LOCAL_RANK=0"));
  }
  DeviceChoice choice{
      {c10::kCUDA, static_cast<c10::DeviceIndex>(placement.local_rank % gpus.count)},
      may_share ? options.transport() : TransportKind::kNccl};
  const char* connections = std::getenv("CUDA_DEVICE_MAX_CONNECTIONS");
  if (connections != nullptr && std::string_view(connections) == "1") {
    choice.warning =
        "CUDA_DEVICE_MAX_CONNECTIONS=1 puts all streams into one queue, so gathers and reduces "
        "cannot overlap compute. Unset it.";
  }
  return choice;
}

}  // namespace lockstep::internal
