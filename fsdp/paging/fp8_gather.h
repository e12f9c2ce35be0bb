#pragma once

#include <ATen/core/Tensor.h>
#include <vector>

#include "lockstep/collectives/transport/transport.h"
#include "lockstep/fsdp/layout/layout.h"

namespace lockstep::internal {

// Gathers a flat of FP8 weights in a byte for each element. Operators then read those values in the
// flat's own dtype, and a product that casts them again gets the same codes back.
class Fp8Gather {
 public:
  Fp8Gather(const Layout& layout, const Flat& flat, c10::Device device);

  // Collective, from a task on the gather stream. Fills `whole`, given this rank's part. The
  // weights' largest magnitudes are kept from call to call, unless `measures`.
  void run(Transport& group, const at::Tensor& whole, const at::Tensor& mine, bool measures) const;

 private:
  std::vector<Range> weights_;
  at::Tensor largest_;
};

}  // namespace lockstep::internal
