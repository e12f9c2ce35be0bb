#pragma once

#include <span>
#include <vector>

namespace lockstep::internal {

// Divides `costs` into that many runs, none empty, so that the dearest is as cheap as can be, and
// then the others as even. Returns their sizes.
std::vector<int> balance(std::span<const double> costs, int runs);

}  // namespace lockstep::internal
