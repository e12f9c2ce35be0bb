#include "lockstep/tools/cli/plan/memory_model.h"

#include <algorithm>

#include "lockstep/tools/cli/plan/holding.h"

namespace lockstep::internal::cli {
namespace {

constexpr double kMib = 1 << 20;
constexpr double kFloat = 4;
// The process itself, as measured.
constexpr double kCpuRuntime = 160 * kMib;
// An allowance for CUDA's context, cuBLAS and NCCL.
constexpr double kGpuRuntime = 2048 * kMib;
// The trainer's default --offload_budget_mib.
constexpr double kSwapBudget = 256 * kMib;
// The most that linear_cross_entropy holds by default.
constexpr double kCpuLogitRows = 512;
constexpr double kCpuLogits = 256 * kMib;
constexpr double kGpuLogits = 1024 * kMib;

Memory memory_of(const ModelSize& model, const Hardware& hardware, const Recipe& recipe,
                 const StageLoad& stage) {
  const Holding held(model, recipe, stage);
  const double compute = recipe.work.element_bytes();
  const bool is_offloaded = recipe.offload != Offload::kNone;
  Memory memory{.runtime = hardware.on_gpu ? kGpuRuntime : kCpuRuntime,
                .parameters = kFloat * held.owned,
                .gradients = kFloat * held.owned_trained,
                .optimizer = 2 * kFloat * held.owned_trained};
  // The rounded shards.
  if (compute < kFloat)
    memory.parameters += compute * (is_offloaded ? held.owned : held.owned_trained);
  if (is_offloaded) {
    memory.offloaded = memory.parameters + memory.gradients + memory.optimizer;
    memory.parameters = memory.gradients = memory.optimizer = 0;
    if (recipe.offload == Offload::kNvme && !hardware.on_gpu) memory.staging = 0.75 * kSwapBudget;
  }

  const bool is_in_place = reads_in_place(model, hardware, recipe);
  if (!is_in_place) {
    memory.gathered =
        compute *
        (recipe.gathers_once() ? held.all : held.root + (std::min(stage.blocks, 2.0) * held.block));
  }
  if (recipe.reduces_once()) {
    memory.in_flight =
        (kFloat * held.trained) + (compute * std::max(held.trained_root, held.trained_block));
  } else {
    // One block's gradients as autograd made them, one staged and one being reduced. The root's are
    // staged last, in its own buffer if that has just been freed and is large enough. CPU
    // ranks read them where they are, unless the sum has two levels.
    const bool is_flat = hardware.ranks_per_node == 1 || hardware.ranks_per_node >= recipe.ranks;
    const bool is_lent =
        !hardware.on_gpu && is_flat && recipe.shards() > 1 && recipe.copies() == 1 && !is_offloaded;
    const bool root_reuses = !recipe.gathers_once() && !is_in_place;
    const bool stages_root = compute < kFloat || !(is_lent || root_reuses);
    memory.in_flight = ((compute + (2 * kFloat)) * held.trained_block) +
                       ((compute + (stages_root ? kFloat : 0)) * held.trained_root);
  }

  const double tokens = recipe.tokens();
  const double attention = hardware.on_gpu ? 0
                                           : 3 * kFloat * model.dropping_heads *
                                                 static_cast<double>(recipe.work.seq_len);
  const double per_block = (compute * model.saved_inputs) +
                           (((compute * model.saved_within) + attention) / recipe.tensor);
  const double blocks = stage.blocks * stage.live_micro_batches;
  const double kept = recipe.recompute
                          ? (blocks * compute * model.width / recipe.tensor) + per_block
                          : blocks * per_block;
  memory.activations = tokens * (kept + (compute * 2 * model.widest / recipe.tensor));
  const double row = stage.has_head ? model.vocabulary * compute / recipe.tensor : 0;
  memory.logits = std::min(
      tokens * row, hardware.on_gpu ? kGpuLogits : std::min(kCpuLogitRows * row, kCpuLogits));
  return memory;
}

}  // namespace

Memory predict_memory(const ModelSize& model, const Hardware& hardware, const Recipe& recipe) {
  Memory most;
  for (const StageLoad& stage : stage_loads(model, recipe)) {
    const Memory memory = memory_of(model, hardware, recipe, stage);
    if (memory.total() > most.total()) most = memory;
  }
  return most;
}

}  // namespace lockstep::internal::cli
