#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "lockstep/fsdp/checkpoint/contents.h"
#include "lockstep/fsdp/checkpoint/loading/tensor_store.h"

namespace lockstep::internal {

// A checkpoint whose files have been checked.
struct OpenCheckpoint {
  TensorStore store;
  std::int64_t ranks;  // That saved it.
  bool keep_hyperparameters = false;
};

// One of the things that a Checkpointer was given. Only `agree` and a Restore communicate.
struct Section {
  using Restore = std::function<void()>;

  std::function<void(Contents&)> collect;
  // Throws unless the checkpoint fits, and changes nothing. What it returns makes the change.
  std::function<Restore(const OpenCheckpoint&)> prepare;
  // The user's code can refuse a checkpoint while restoring it, and so goes first.
  bool is_users = false;
  // Collective. Adds what depends on all ranks, once they are known to have the same sections.
  std::function<void(Contents&, const RankSet& active)> agree{};
};

}  // namespace lockstep::internal
