#pragma once

#include <cstdint>
#include <optional>

#include "lockstep/examples/transformer/data/loader.h"
#include "lockstep/examples/transformer/options.h"
#include "lockstep/tools/transformer/model_config.h"

namespace transformer {

/// What the options' paths lead to, as one rank sees it.
struct Inputs {
  ModelConfig config;
  /// Identifies the weights in `config.folder`, if there is one.
  std::optional<std::uint64_t> base;
  std::int64_t seq_len = 0;
  Loader training;
  std::optional<Loader> validation;
};

/// Throws if a file is missing or unusable, or if a flag does not suit the model or the world. It
/// is quick, so call it before building the model.
Inputs open_inputs(const TrainOptions& options, int rank, int world_size);

/// The step at which a run ends, if `training` stands at the start of its next pass after `step`
/// steps. It is the same on all ranks. Mock data without --steps has no end.
std::optional<std::int64_t> last_step(const TrainOptions& options, const Loader& training,
                                      std::int64_t step);

}  // namespace transformer
