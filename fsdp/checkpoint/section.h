#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "lockstep/fsdp/checkpoint/contents.h"
#include "lockstep/fsdp/checkpoint/tensor_store.h"

namespace lockstep::internal {

class ShardedOptimizer;

// A checkpoint whose files have been checked.
struct OpenCheckpoint {
  TensorStore store;
  std::int64_t ranks;  // That saved it.
  bool keep_hyperparameters = false;
};

// One of the things that a Checkpointer was given. Only `agree` communicates.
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

// The first model's tensors are stored as weights, under their own names.
Section model_section(const std::string& name, const std::shared_ptr<Engine>& engine,
                      bool is_first);
Section optimizer_section(const std::string& name, ShardedOptimizer& optimizer);
Section random_section(int rank, c10::Device device);

}  // namespace lockstep::internal
