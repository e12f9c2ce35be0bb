// Lockstep's public API. Only the headers listed here and "lockstep/testing.h" are public, and in
// them, nothing in lockstep::internal is.
#pragma once

#include "lockstep/collectives/call_site.h"         // IWYU pragma: export
#include "lockstep/collectives/error.h"             // IWYU pragma: export
#include "lockstep/collectives/group.h"             // IWYU pragma: export
#include "lockstep/collectives/init_options.h"      // IWYU pragma: export
#include "lockstep/collectives/mesh.h"              // IWYU pragma: export
#include "lockstep/collectives/profiler.h"          // IWYU pragma: export
#include "lockstep/collectives/reduce_op.h"         // IWYU pragma: export
#include "lockstep/collectives/world.h"             // IWYU pragma: export
#include "lockstep/fsdp/broadcast.h"                // IWYU pragma: export
#include "lockstep/fsdp/checkpoint/checkpointer.h"  // IWYU pragma: export
#include "lockstep/fsdp/checkpoint/weights.h"       // IWYU pragma: export
#include "lockstep/fsdp/custom_collectives.h"       // IWYU pragma: export
#include "lockstep/fsdp/deferred_init.h"            // IWYU pragma: export
#include "lockstep/fsdp/experts.h"
#include "lockstep/fsdp/fp8_options.h"
#include "lockstep/fsdp/local_experts.h"
#include "lockstep/fsdp/lora_options.h"       // IWYU pragma: export
#include "lockstep/fsdp/optim/adamw.h"        // IWYU pragma: export
#include "lockstep/fsdp/optim/grad_scaler.h"  // IWYU pragma: export
#include "lockstep/fsdp/optim/optimizer.h"    // IWYU pragma: export
#include "lockstep/fsdp/optim/rule_options.h"
#include "lockstep/fsdp/optim/schedule.h"        // IWYU pragma: export
#include "lockstep/fsdp/optim/wrapped_type.h"    // IWYU pragma: export
#include "lockstep/fsdp/pipeline.h"              // IWYU pragma: export
#include "lockstep/fsdp/pipeline_plan.h"         // IWYU pragma: export
#include "lockstep/fsdp/recompute.h"             // IWYU pragma: export
#include "lockstep/fsdp/shard_options.h"         // IWYU pragma: export
#include "lockstep/fsdp/shard_stats.h"           // IWYU pragma: export
#include "lockstep/fsdp/sharded_model.h"         // IWYU pragma: export
#include "lockstep/fsdp/tensor_parallel_plan.h"  // IWYU pragma: export
#include "lockstep/join/distributed_sampler.h"   // IWYU pragma: export
#include "lockstep/join/join.h"                  // IWYU pragma: export
#include "lockstep/offload/io/aio_handle.h"      // IWYU pragma: export
#include "lockstep/offload/io/aio_options.h"     // IWYU pragma: export
#include "lockstep/offload/offload_policy.h"     // IWYU pragma: export
#include "lockstep/operators/fused.h"            // IWYU pragma: export
