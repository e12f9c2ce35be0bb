#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/tools/cli/plan/memory_model.h"

namespace lockstep::internal::cli {

struct Hardware {
  int ranks = 0;
  int ranks_per_node = 0;
  bool on_gpu = false;
  double memory = 0;       // Bytes per rank.
  double host_memory = 0;  // Bytes per node, beside GPUs.
  bool has_disk = false;   // For offloading.

  // The rest is left to fragmentation, and to the estimate's own error.
  double usable() const { return 0.87 * memory; }
};

struct Work {
  std::int64_t seq_len = 0;
  std::int64_t samples_per_step = 0;  // Over all ranks.
  bool in_bf16 = false;
};

struct Plan {
  Recipe recipe;
  std::int64_t accumulate = 1;
  Memory memory;
};

// The quickest recipe that fits, going by the traffic and the extra compute of each.
std::optional<Plan> choose_plan(const ModelSize& model, const Hardware& hardware, const Work& work);
// The one that needs least on this hardware, whether it fits or not.
Plan smallest_plan(const ModelSize& model, const Hardware& hardware, const Work& work);

}  // namespace lockstep::internal::cli
