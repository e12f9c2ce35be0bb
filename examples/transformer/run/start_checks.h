// What can be found wrong before the model is built, which can take minutes.

#pragma once

#include <cstdint>
#include <optional>

#include "lockstep/collectives/world.h"
#include "lockstep/examples/transformer/inputs.h"
#include "lockstep/examples/transformer/run/resume_point.h"

namespace transformer {

inline constexpr std::int64_t kByteVocabulary = 256;

/// Whether this is a run that is started again, and --export has the step that it resumes.
bool has_exported(const TrainOptions& options, const std::optional<ResumePoint>& resume_point);

/// Collective. Throws if the data does not suit the model, if a result could not be written in the
/// end, or if the ranks were given different work.
void check_start(const lockstep::World& world, const TrainOptions& options, const Inputs& inputs,
                 const std::optional<ResumePoint>& resume_point);

}  // namespace transformer
