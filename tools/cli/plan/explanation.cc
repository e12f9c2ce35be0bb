#include "lockstep/tools/cli/plan/explanation.h"

#include <array>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "lockstep/tools/cli/sizes.h"

namespace lockstep::internal::cli {
namespace {

constexpr int kMostRanks = 1 << 14;

// Why a quicker recipe, which `name` stands for, was passed over.
std::string why_not(const char* name, const Recipe& quicker, const ModelSize& model,
                    const Hardware& hardware) {
  const double need = estimate(model, quicker).total();
  if (need <= hardware.usable())
    return absl::StrCat(name, " would fit too, but offloading is planned for the least memory");
  return absl::StrCat(name, " would need ", size_of(need), ", and ", size_of(hardware.usable()),
                      " is usable");
}

std::string why_strategy(const Recipe& recipe, const ModelSize& model, const Hardware& hardware) {
  if (recipe.strategy == Sharding::kDdp)
    return "the whole state fits on each rank, so nothing is gathered";
  const bool is_zero2 = recipe.strategy == Sharding::kZero2;
  Recipe other = recipe;
  other.strategy = is_zero2 ? Sharding::kDdp : Sharding::kZero2;
  return absl::StrCat(
      is_zero2 ? "weights are gathered once a step; " : "only the blocks in use are whole; ",
      why_not(is_zero2 ? "ddp" : "zero2", other, model, hardware));
}

std::string why_replicas(const Recipe& recipe, const Hardware& hardware) {
  if (recipe.replicas > 1) {
    return absl::StrCat("a mesh of ", recipe.replicas, " × ", recipe.shards(),
                        ": gathers stay within a node");
  }
  if (recipe.strategy == Sharding::kDdp) return "ddp needs no mesh";
  return hardware.ranks > hardware.ranks_per_node
             ? "one node's ranks are too few to share the state"
             : "all ranks are on one node";
}

}  // namespace

std::vector<Choice> choices_of(const Plan& plan, const ModelSize& model, const Hardware& hardware) {
  constexpr std::array kStrategies{"ddp", "zero2", "zero3"};
  constexpr std::array kOffloads{"none", "cpu", "nvme"};
  const Recipe& recipe = plan.recipe;
  const auto why_not_with = [&](const auto& change) {
    Recipe other = recipe;
    change(other);
    return why_not("going without", other, model, hardware);
  };
  return {
      {absl::StrCat("--strategy=", kStrategies.at(static_cast<int>(recipe.strategy))), false,
       why_strategy(recipe, model, hardware)},
      {absl::StrCat("--replicas=", recipe.replicas), false, why_replicas(recipe, hardware)},
      {recipe.in_bf16 ? "--precision=bf16" : "--precision=fp32", true,
       recipe.in_bf16 ? "half the activations and gathers, over fp32 masters"
                      : "exact; most CPUs are no faster in bf16"},
      {recipe.recompute ? "--recompute=true" : "--recompute=false", false,
       recipe.recompute
           ? "a third more compute; " + why_not_with([](Recipe& r) { r.recompute = false; })
           : "the activations fit"},
      {absl::StrCat("--offload=", kOffloads.at(static_cast<int>(recipe.offload))), false,
       recipe.offload == Offload::kNone ? "the state fits" : "slow; " + why_not_with([](Recipe& r) {
                                                               r.offload = Offload::kNone;
                                                             })},
      {absl::StrCat("--batch_size=", recipe.batch_size), false,
       "the largest useful one that fits and divides a rank's share of the step"},
      {absl::StrCat("--accumulate=", plan.accumulate), true,
       absl::StrCat("a step has ", recipe.ranks * recipe.batch_size * plan.accumulate,
                    " samples; trading it against --batch_size changes only speed")},
  };
}

std::string describe(const std::vector<Choice>& choices) {
  std::string text = absl::StrFormat("%-22s %-12s %s\n", "Choice", "Changes", "Why");
  for (const auto& [flag, changes_convergence, reason] : choices) {
    absl::StrAppendFormat(&text, "%-22s %-12s %s\n", flag,
                          changes_convergence ? "convergence" : "only speed", reason);
  }
  return text;
}

std::string describe(const Plan& plan, const Hardware& hardware) {
  const Memory& memory = plan.memory;
  std::string text =
      absl::StrCat("Memory per rank, estimated",
                   hardware.on_gpu ? " (the formula has been checked on CPUs only)" : "", ":\n");
  for (const auto& [kind, bytes] : {std::pair("runtime", memory.runtime),
                                    {"parameters", memory.parameters},
                                    {"gradients", memory.gradients},
                                    {"optimizer state", memory.optimizer},
                                    {"gathered units", memory.gathered},
                                    {"gradients in flight", memory.in_flight},
                                    {"activations", memory.activations},
                                    {"logits", memory.logits},
                                    {"I/O staging", memory.staging}}) {
    if (bytes > 0) absl::StrAppendFormat(&text, "  %-20s %8.0f MiB\n", kind, bytes / kMib);
  }
  absl::StrAppendFormat(&text, "  %-20s %8.0f MiB of %s\n", "total", memory.total() / kMib,
                        size_of(hardware.memory));
  if (memory.offloaded > 0) {
    absl::StrAppendFormat(&text, "  %-20s %8.0f MiB\n",
                          plan.recipe.offload == Offload::kCpu ? "and on the host" : "and on disk",
                          memory.offloaded / kMib);
  }
  return text;
}

std::string describe_remedies(const transformer::ModelConfig& config, std::int64_t lora_rank,
                              const Hardware& hardware, const Work& work) {
  const ModelSize model(config, lora_rank);
  const double least = smallest_plan(model, hardware, work).memory.total();
  std::string text =
      absl::StrCat("Nothing fits: the smallest recipe needs ", size_of(least), " per rank, and ",
                   size_of(hardware.usable()), " of ", size_of(hardware.memory),
                   " is usable.\nAny one of these would do:\n");
  const auto offer = [&](const ModelSize& other_model, const Hardware& other,
                         const Work& other_work, const std::string& change) {
    const bool fits = choose_plan(other_model, other, other_work).has_value();
    if (fits) absl::StrAppend(&text, "  ", change, "\n");
    return fits;
  };
  Hardware other = hardware;
  const double mib = std::ceil(least / hardware.usable() * hardware.memory / kMib) + 1;
  other.memory = mib * kMib;
  offer(model, other, work, absl::StrFormat("--memory=%.0fMiB", mib));
  for (other = hardware; other.ranks * 2 <= kMostRanks;) {
    other.ranks *= 2;
    if (offer(model, other, work,
              absl::StrCat(hardware.on_gpu ? "--gpus=" : "--cpu_ranks=", other.ranks,
                           " --per_node=", other.ranks_per_node)))
      break;
  }
  other = hardware;
  other.has_disk = true;
  offer(model, other, work, "--offload_dir=FOLDER, on a fast local disk");
  for (Work shorter = work; (shorter.seq_len /= 2) >= 16;) {
    if (offer(model, hardware, shorter,
              absl::StrCat("--seq_len=", shorter.seq_len, ", which changes convergence")))
      break;
  }
  if (lora_rank == 0)
    offer(ModelSize(config, 16), hardware, work, "--goal=lora, which changes convergence");
  return text;
}

}  // namespace lockstep::internal::cli
