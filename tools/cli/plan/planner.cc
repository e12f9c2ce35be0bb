#include "lockstep/tools/cli/plan/planner.h"

#include <algorithm>

namespace lockstep::internal::cli {
namespace {

// With fewer tokens in a micro-batch, the device waits for weights and launches.
constexpr std::int64_t kEnoughGpuTokens = 4096;
constexpr std::int64_t kEnoughCpuTokens = 256;
// More gain nothing.
constexpr std::int64_t kMostTokensFactor = 4;

// From the quickest to the smallest.
std::vector<Recipe> candidates(const Hardware& hardware, const Work& work) {
  const Recipe base{.ranks = hardware.ranks,
                    .on_gpu = hardware.on_gpu,
                    .in_bf16 = work.in_bf16,
                    .seq_len = work.seq_len};
  const int nodes = hardware.ranks / hardware.ranks_per_node;
  std::vector<Recipe> all;
  const auto add = [&](Sharding strategy, int replicas, bool recompute, Offload offload) {
    Recipe& recipe = all.emplace_back(base);
    recipe.strategy = strategy;
    recipe.replicas = replicas;
    recipe.recompute = recompute;
    recipe.offload = offload;
  };
  for (const bool recompute : {false, true}) {
    add(Sharding::kDdp, 1, recompute, Offload::kNone);
    for (const int replicas : {nodes, 1}) {
      if (hardware.ranks / replicas > 1) add(Sharding::kZero2, replicas, recompute, Offload::kNone);
      add(Sharding::kZero3, replicas, recompute, Offload::kNone);
    }
  }
  if (hardware.on_gpu) add(Sharding::kZero3, 1, true, Offload::kCpu);
  if (hardware.has_disk) add(Sharding::kZero3, 1, true, Offload::kNvme);
  return all;
}

bool host_has_room(const Recipe& recipe, const Memory& memory, const Hardware& hardware) {
  return recipe.offload != Offload::kCpu ||
         memory.offloaded * hardware.ranks_per_node <= 0.87 * hardware.host_memory;
}

std::int64_t samples_per_rank(const Hardware& hardware, const Work& work) {
  return (work.samples_per_step + hardware.ranks - 1) / hardware.ranks;
}

// The micro-batch divides the rank's share, so that memory never changes the step's batch.
std::optional<Plan> with_largest_batch(const ModelSize& model, Recipe recipe,
                                       const Hardware& hardware, std::int64_t share,
                                       std::int64_t most) {
  for (recipe.batch_size = std::min(share, most); recipe.batch_size > 0; --recipe.batch_size) {
    const Memory memory = estimate(model, recipe);
    if (share % recipe.batch_size == 0 && memory.total() <= hardware.usable() &&
        host_has_room(recipe, memory, hardware)) {
      return {{recipe, share / recipe.batch_size, memory}};
    }
  }
  return std::nullopt;
}

}  // namespace

std::optional<Plan> choose_plan(const ModelSize& model, const Hardware& hardware,
                                const Work& work) {
  const std::int64_t share = samples_per_rank(hardware, work);
  const std::int64_t enough = std::max<std::int64_t>(
      1, (hardware.on_gpu ? kEnoughGpuTokens : kEnoughCpuTokens) / work.seq_len);
  std::optional<Plan> best;
  for (const Recipe& recipe : candidates(hardware, work)) {
    // Offloading costs more than a small micro-batch does.
    if (best && recipe.offload != Offload::kNone) break;
    const std::optional<Plan> plan =
        with_largest_batch(model, recipe, hardware, share, kMostTokensFactor * enough);
    if (plan && (!best || plan->recipe.batch_size > best->recipe.batch_size)) best = plan;
    if (best && best->recipe.batch_size >= std::min(share, enough)) break;
  }
  return best;
}

Plan smallest_plan(const ModelSize& model, const Hardware& hardware, const Work& work) {
  std::optional<Plan> smallest;
  for (const Recipe& recipe : candidates(hardware, work)) {
    const Memory memory = estimate(model, recipe);
    if (host_has_room(recipe, memory, hardware) &&
        (!smallest || memory.total() < smallest->memory.total())) {
      smallest = {recipe, samples_per_rank(hardware, work), memory};
    }
  }
  return smallest.value();
}

}  // namespace lockstep::internal::cli
