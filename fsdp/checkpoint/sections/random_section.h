#pragma once

#include <c10/core/Device.h>

#include "lockstep/fsdp/checkpoint/sections/section.h"

namespace lockstep::internal {

// This rank's default generators.
Section random_section(int rank, c10::Device device);

}  // namespace lockstep::internal
