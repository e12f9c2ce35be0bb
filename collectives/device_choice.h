#pragma once

#include <c10/core/Device.h>

#include <string>

#include "lockstep/collectives/cuda/cuda.h"
#include "lockstep/collectives/init_options.h"
#include "lockstep/collectives/launch/placement.h"

namespace lockstep::internal {

struct DeviceChoice {
  c10::Device device;
  TransportKind transport;  // kAuto only on a CPU, where it depends on what the ranks can share.
  std::string warning{};

  // What all ranks must have in common, in words.
  std::string describe() const;
};

// Throws if `options` cannot be met with these GPUs.
DeviceChoice choose_device(const InitOptions& options, const Placement& placement,
                           const Gpus& gpus);

}  // namespace lockstep::internal
