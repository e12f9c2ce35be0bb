#pragma once

#include "lockstep/tools/cli/plan/hardware.h"
#include "lockstep/tools/cli/plan/stage_load.h"

namespace lockstep::internal::cli {

// The elements of a stage that one rank works with, once they are cut and spread.
struct Holding {
  Holding(const ModelSize& model, const Recipe& recipe, const StageLoad& stage)
      : root(stage.root / recipe.tensor),
        block((model.block / recipe.tensor) + (model.experts / recipe.expert_ranks)),
        all(root + (stage.blocks * block)),
        trained_root(model.is_frozen ? 0 : root),
        trained_block(model.is_frozen ? model.trainable_block / recipe.tensor : block),
        trained(trained_root + (stage.blocks * trained_block)) {
    // Experts that are spread are sharded over a team's tensor axis too.
    const double spread = recipe.expert_ranks > 1 ? stage.blocks * model.experts : 0;
    owned = (all - (spread / recipe.expert_ranks) + (spread / recipe.tensor)) / recipe.shards();
    owned_trained = model.is_frozen ? trained / recipe.shards() : owned;
  }

  double root;
  double block;
  double all;
  double trained_root;
  double trained_block;
  double trained;
  double owned = 0;  // In its shards.
  double owned_trained = 0;
};

// Whether operators read shards where they lie, so that a gather copies nothing.
inline bool reads_in_place(const ModelSize& model, const Hardware& hardware, const Recipe& recipe) {
  const bool shares_host = !hardware.on_gpu && hardware.ranks == hardware.ranks_per_node &&
                           recipe.shards() == recipe.ranks &&
                           recipe.work.precision != Precision::kFp8;
  return (recipe.shards() == 1 || shares_host) && recipe.offload == Offload::kNone &&
         (recipe.work.precision == Precision::kFp32 || !model.is_frozen);
}

}  // namespace lockstep::internal::cli
