#pragma once

#include <c10/core/DeviceType.h>
#include <torch/arg.h>

#include <chrono>
#include <cstdint>
#include <optional>

namespace lockstep {

/// What moves tensors between ranks.
enum class TransportKind : std::uint8_t {
  kAuto,  ///< NCCL on GPUs. On CPUs, shared memory within a host and Gloo between hosts.
  kGloo,  ///< On GPUs it goes through host memory, and ranks may share a GPU.
  kNccl,
  kSharedMemory,  ///< For ranks on one host. On GPUs it behaves as Gloo does.
};

struct InitOptions {
  /// The longest that a rank waits for another, at start-up and ever after. More than a year counts
  /// as one.
  TORCH_ARG(std::chrono::milliseconds, timeout) = std::chrono::minutes(10);
  TORCH_ARG(TransportKind, transport) = TransportKind::kAuto;
  /// CPU or CUDA. By default, CUDA if this build has it and the host has a GPU.
  TORCH_ARG(std::optional<c10::DeviceType>, device_type) = std::nullopt;
};

}  // namespace lockstep
