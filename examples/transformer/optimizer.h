#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "lockstep/examples/transformer/language_model.h"
#include "lockstep/examples/transformer/options.h"
#include "lockstep/fsdp/optim/optimizer.h"

namespace transformer {

/// Collective.
std::unique_ptr<lockstep::Optimizer> make_optimizer(const LanguageModel& model,
                                                    const OptimizerOptions& options);

/// A cosine needs `total_steps`.
lockstep::Schedule make_schedule(const OptimizerOptions& options,
                                 std::optional<std::int64_t> total_steps);

/// After a load that restored the optimizer's own settings. Those flags that were given replace
/// them, and the others are made to say the same.
void reconcile(lockstep::Optimizer& optimizer, TrainOptions& options);

}  // namespace transformer
