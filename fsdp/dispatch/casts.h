// Mixed precision. There is no module boundary at which to cast, so the casts go around each
// operator that uses a unit's parameters. The fallback lies above autograd, which differentiates
// them like the user's own.
#pragma once

#include <ATen/core/ivalue.h>

#include <optional>
#include <span>

#include "lockstep/fsdp/libtorch/operator_traits.h"
#include "lockstep/fsdp/shard_options.h"

namespace lockstep::internal {

class OperatorCasts {
 public:
  // Casts `arguments` as the policy asks.
  OperatorCasts(const MixedPrecisionPolicy& policy, const OperatorTraits& traits,
                std::span<c10::IValue> arguments);

  void cast_results(std::span<c10::IValue> results) const;

 private:
  std::optional<at::ScalarType> result_dtype_;
};

}  // namespace lockstep::internal
