#pragma once

#include <filesystem>
#include <optional>

#include "lockstep/collectives/world.h"
#include "lockstep/examples/transformer/inputs.h"
#include "lockstep/examples/transformer/language_model.h"
#include "lockstep/examples/transformer/run/resume_point.h"

namespace transformer {

/// Completes the options of LoRA from the model and from any adapter that the run starts from, or
/// removes them if there is to be none. Throws if they contradict each other or other flags.
void settle_lora(TrainOptions& options, const ModelConfig& config,
                 const std::optional<ResumePoint>& resume_point);

/// Collective. As the files that the run starts from have them.
FrozenDtypes find_frozen_dtypes(const lockstep::World& world, const TrainOptions& options,
                                const ModelConfig& config,
                                const std::optional<ResumePoint>& resume_point);

}  // namespace transformer
