#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <cstdint>
#include <utility>
#include <vector>

#include "lockstep/fsdp/cuts/team_axis.h"

namespace lockstep::internal {

// Teammates' default generators are alike, so that their whole tensors are. While this lives they
// differ, for numbers that go into parts. No collective of that axis may be made meanwhile.
class OwnRandomness {
 public:
  // The same on all teammates.
  static std::uint64_t draw_seed();

  OwnRandomness(const TeamAxis& axis, c10::Device device, std::uint64_t seed);
  OwnRandomness(const OwnRandomness&) = delete;
  OwnRandomness& operator=(const OwnRandomness&) = delete;
  ~OwnRandomness();

 private:
  std::vector<std::pair<at::Generator, at::Tensor>> states_;
};

}  // namespace lockstep::internal
