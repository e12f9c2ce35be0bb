#pragma once

#include <functional>
#include <string>
#include <vector>

#include "lockstep/collectives/world.h"

namespace transformer {

/// Collective. Only rank 0 calls `find`, and all get what it returns. No string may hold a NUL.
std::vector<std::string> from_rank_zero(const lockstep::World& world,
                                        const std::function<std::vector<std::string>()>& find);

}  // namespace transformer
