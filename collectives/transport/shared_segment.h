#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>

#include "lockstep/collectives/control/channel.h"

namespace lockstep::internal {

// Zeroed memory that the ranks of a host map. It has no name in any file system, so other users
// cannot open it, and it goes with the last rank however that ends.
struct SharedSegment {
  std::shared_ptr<std::byte> memory{};  // On all ranks that asked for some, or on none.
  std::string why_none{};
};

// Collective. Ranks that name the same `first` rank get the same memory, unless they ask for no
// bytes. `purpose` is the channel's.
SharedSegment share_memory(Channel& channel, int first, std::size_t bytes,
                           std::string_view purpose);

}  // namespace lockstep::internal
