#pragma once

#include <cstddef>
#include <memory>
#include <string>

#include "lockstep/collectives/control/channel.h"

namespace lockstep::internal {

// Zeroed memory that all ranks map. It has no name in any file system, so other users cannot open
// it, and it goes with the last rank however that ends.
struct SharedSegment {
  std::shared_ptr<std::byte> memory{};  // On all ranks or on none.
  std::string why_none{};
};

// Collective.
SharedSegment share_memory(Channel& channel, std::size_t bytes);

}  // namespace lockstep::internal
