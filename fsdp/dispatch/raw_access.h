#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "lockstep/fsdp/dispatch/pins.h"

namespace lockstep::internal {

// What is behind an UnshardScope.
class RawAccess {
 public:
  // Starts the gathers.
  explicit RawAccess(const std::vector<at::Tensor>& tensors);
  RawAccess(const RawAccess&) = delete;
  RawAccess& operator=(const RawAccess&) = delete;
  // Fails the world if the memory was written behind Lockstep's back, as the write would be lost.
  ~RawAccess();

  void wait();

 private:
  Pins pins_;
  std::size_t open_groups_ = 0;
};

}  // namespace lockstep::internal
