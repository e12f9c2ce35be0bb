// A model with experts, for tests.
#pragma once

#include "lockstep/fsdp/experts.h"
#include "lockstep/tests/support/models.h"

namespace lockstep::testing {

// Of two layers, "up" and "down", the first with a bias. Rows have 8 elements.
Experts make_experts(std::int64_t count, std::int64_t inner = 12);
// The same result, from a loop over the experts with libtorch's plain operators.
at::Tensor mix_plainly(const Experts& layer, const at::Tensor& tokens, const at::Tensor& choices,
                       const at::Tensor& gates);

struct MixtureModel {
  std::int64_t experts = 5;
  bool recomputes = false;
  bool freezes_experts = false;  // Those of block "1", and the bias of "2".
  bool sequence_parallel = true;
  bool prefers_one = false;  // Every token takes expert 3, and no other.
};
// An embedding, blocks "0" to "3" and a tied head, also as a list of layers. Bit i of `Batch::path`
// skips block i, except in a pipeline. While it is not sharded, it mixes plainly. It has a plan for
// 2 or 3 ranks.
TestModel make_mixture(MixtureModel kind = {});

}  // namespace lockstep::testing
