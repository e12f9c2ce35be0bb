#pragma once

#include <torch/arg.h>

#include <cstdint>
#include <filesystem>
#include <optional>
#include <utility>

#include "lockstep/offload/io/aio_options.h"

namespace lockstep {

namespace internal {
struct PolicyAccess;
}  // namespace internal

/// Keeps a rank's shards, their gradients and optimizer state in host memory. The optimizer steps
/// on the CPU.
struct CPUOffloadPolicy {
  /// With true, only optimizer state is on the host. It passes through the device for each step.
  TORCH_ARG(bool, optimizer_only) = false;
  /// With false, copies do not overlap compute, but the system may swap the memory out.
  TORCH_ARG(bool, pin_memory) = true;
};

/// Keeps them in a file in `folder`, which only this process can reach and which vanishes with it.
/// The optimizer steps on the CPU, a part at a time.
struct NVMeOffloadPolicy {
  explicit NVMeOffloadPolicy(std::filesystem::path folder) : folder_(std::move(folder)) {}

  TORCH_ARG(std::filesystem::path, folder);
  /// With true, only optimizer state is in the file. Shards and gradients are in host memory.
  TORCH_ARG(bool, shards_in_host_memory) = false;
  /// The most host memory through which each rank moves the file's data; 1 MiB at least. Gathered
  /// units, and the gradients of the unit in hand, are not part of it.
  TORCH_ARG(std::int64_t, host_budget_bytes) = 256 << 20;
  TORCH_ARG(AioOptions, io) = {};
};

/// Either of those, or by default none.
class OffloadPolicy {
 public:
  OffloadPolicy() = default;
  // NOLINTBEGIN(google-explicit-constructor): each is an OffloadPolicy.
  OffloadPolicy(const CPUOffloadPolicy& cpu) : cpu_(cpu) {}
  OffloadPolicy(const NVMeOffloadPolicy& nvme) : nvme_(nvme) {}
  // NOLINTEND(google-explicit-constructor)

 private:
  friend struct internal::PolicyAccess;

  std::optional<CPUOffloadPolicy> cpu_;
  std::optional<NVMeOffloadPolicy> nvme_;
};

}  // namespace lockstep
