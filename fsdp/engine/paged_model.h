#pragma once

#include "lockstep/fsdp/engine/shards.h"
#include "lockstep/fsdp/experts/expert_server.h"
#include "lockstep/fsdp/gradients/backward_tracker.h"
#include "lockstep/fsdp/gradients/late_gradients.h"
#include "lockstep/fsdp/gradients/placeholders.h"
#include "lockstep/fsdp/paging/pager.h"

namespace lockstep::internal {

// What an operator on a sharded parameter may touch. A PagedStorage leads here. The references do
// not change, and can be read without a Lock.
struct PagedModel {
  Runtime& runtime;
  const Layout& layout;
  const Settings& settings;
  const AxisRef& tensor_axis;
  const AxisRef& context_axis;
  Pager* const pager ABSL_PT_GUARDED_BY(runtime_lock);
  BackwardTracker* const tracker ABSL_PT_GUARDED_BY(runtime_lock);
  Shards* const shards ABSL_PT_GUARDED_BY(runtime_lock);
  Placeholders* placeholders ABSL_PT_GUARDED_BY(runtime_lock) = nullptr;
  // Null unless they are spread.
  ExpertServer* experts ABSL_PT_GUARDED_BY(runtime_lock) = nullptr;
  // Only a pipeline changes it, while no backward runs.
  std::shared_ptr<LateGradients> late = std::make_shared<LateGradients>();
};

}  // namespace lockstep::internal
