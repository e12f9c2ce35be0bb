#pragma once

#include <cstdint>

namespace lockstep::internal {

enum class Direction : std::uint8_t { kForward, kBackward };

}  // namespace lockstep::internal
