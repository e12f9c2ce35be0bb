#pragma once

#include <vector>

#include "lockstep/fsdp/engine/local_tensors.h"
#include "lockstep/fsdp/engine/shards.h"
#include "lockstep/fsdp/layout/model_context.h"

namespace lockstep::internal {

// What a checkpoint may touch of a model, inside a meeting.
struct ModelState {
  ModelContext& context;
  Shards& shards;
  LocalTensors& local_tensors;
  // Every name of every parameter and buffer. A tied one has several.
  std::vector<NamedTensor> names;
  ModuleWatch module;
};

}  // namespace lockstep::internal
