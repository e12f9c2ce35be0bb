#pragma once

#include <c10/core/ScalarType.h>

#include <cstdint>
#include <string_view>

#include "lockstep/collectives/world.h"
#include "lockstep/examples/transformer/options.h"
#include "lockstep/fsdp/optim/grad_scaler.h"

namespace transformer {

/// Collective. The dtype in which the model computes, the same on all ranks.
c10::ScalarType choose_dtype(Precision precision, const lockstep::World& world);

/// As --precision spells it.
std::string_view name_of(c10::ScalarType dtype);

/// Collective. A scaler for losses that are sums over up to `batch_tokens` targets. It does nothing
/// unless `dtype` is fp16.
lockstep::GradScaler make_scaler(c10::ScalarType dtype, std::int64_t batch_tokens,
                                 const lockstep::World& world);

}  // namespace transformer
