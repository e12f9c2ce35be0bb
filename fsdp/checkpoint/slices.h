#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "lockstep/fsdp/layout/layout.h"

namespace lockstep::internal {

// A tensor in a file that has consecutive elements of a parameter, as one expert's weight has of
// its stack.
struct Slice {
  std::string name;
  std::vector<std::int64_t> shape;
  Range range;
};

// In order. None, unless files hold the parameter in slices.
std::vector<Slice> slices_of(const Parameter& parameter);

}  // namespace lockstep::internal
