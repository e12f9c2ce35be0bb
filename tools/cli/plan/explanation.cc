#include "lockstep/tools/cli/plan/explanation.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "lockstep/tools/cli/sizes.h"

namespace lockstep::internal::cli {
namespace {

constexpr int kMostRanks = 1 << 14;

constexpr auto kShares = std::to_array<std::pair<const char*, double StepTime::*>>(
    {{"compute", &StepTime::compute},
     {"recomputation", &StepTime::recomputation},
     {"gathers and reduces", &StepTime::sharding},
     {"the team's traffic", &StepTime::teams},
     {"the experts' traffic", &StepTime::experts},
     {"the pipeline's bubble", &StepTime::pipeline},
     {"the optimizer", &StepTime::optimizer},
     {"offloading", &StepTime::offloading}});

std::string why_it_lost(const Plan& rival, const Plan& winner) {
  if (!rival.fits) return absl::StrCat("would need ", size_of(rival.memory.total()));
  for (const std::string_view rule : rival.broken_rules) {
    if (std::ranges::count(winner.broken_rules, rule) == 0)
      return absl::StrCat("breaks a rule: ", rule);
  }
  const double loss = (rival.time.total() / winner.time.total()) - 1;
  if (loss < 0.005) return loss < -0.005 ? "gains too little for its complexity" : "is no quicker";
  const auto* cause = std::ranges::max_element(kShares, {}, [&](const auto& share) {
    return rival.time.*share.second - winner.time.*share.second;
  });
  return absl::StrFormat("is %.0f%% slower, mostly for %s", std::max(1.0, 100 * loss),
                         cause->first);
}

// The values on either side of the winner's.
std::string why_chosen(Knob knob, const std::map<int, Plan>& rivals, const Plan& winner) {
  std::vector<std::string> reasons;
  const auto add = [&](const auto& rival) {
    reasons.push_back(absl::StrCat(setting(knob, rival->first).substr(flag_of(knob).size() + 1),
                                   " ", why_it_lost(rival->second, winner)));
  };
  const auto own = rivals.find(value_of(winner.recipe, knob));
  if (own != rivals.begin()) add(std::prev(own));
  if (std::next(own) != rivals.end()) add(std::next(own));
  return reasons.empty() ? "nothing else can run" : absl::StrJoin(reasons, "; ");
}

// Its flags, but for those that the trainer has anyway.
std::string layout_of(const Recipe& recipe) {
  std::vector<std::string> flags;
  for (int index = 0; index < kKnobCount; ++index) {
    const auto knob = static_cast<Knob>(index);
    const int value = value_of(recipe, knob);
    if (knob == kStrategy || knob == kBatchSize || value != value_of(Recipe(), knob))
      flags.push_back(setting(knob, value));
  }
  return absl::StrJoin(flags, " ");
}

}  // namespace

std::vector<Choice> choices_of(const Question& question, const Answer& answer) {
  const Plan& winner = answer.best.front();
  const Recipe& recipe = winner.recipe;
  std::vector<Choice> choices;
  for (int index = 0; index < kKnobCount; ++index) {
    const auto knob = static_cast<Knob>(index);
    if (knob == kSchedule && recipe.stages == 1) continue;
    if (knob == kExpertRanks && question.model.expert_count == 0) continue;
    choices.push_back(
        {setting(knob, value_of(recipe, knob)), false,
         question.given.at(knob) ? "as given" : why_chosen(knob, answer.rivals.at(knob), winner)});
  }
  choices.push_back({absl::StrCat("--accumulate=", recipe.accumulate()), true,
                     absl::StrCat("a step has ", recipe.work.samples_per_step,
                                  " samples; trading it against --batch_size changes only speed")});
  constexpr auto kPrecisions = std::to_array<std::pair<const char*, const char*>>(
      {{"--precision=fp32", "exact; most CPUs are no faster in bf16"},
       {"--precision=bf16", "half the activations and gathers, over fp32 masters"},
       {"--precision=fp8", "bf16, with quicker products in the blocks"}});
  const auto& [flag, reason] = kPrecisions.at(static_cast<int>(recipe.work.precision));
  choices.push_back({flag, true, reason});
  return choices;
}

std::string describe(const std::vector<Choice>& choices) {
  std::string text = absl::StrFormat("%-32s %-12s %s\n", "Choice", "Changes", "Why");
  for (const auto& [flag, changes_convergence, reason] : choices) {
    absl::StrAppendFormat(&text, "%-32s %-12s %s\n", flag,
                          changes_convergence ? "convergence" : "only speed", reason);
  }
  return text;
}

std::string describe(const std::vector<Plan>& best, const Hardware& hardware) {
  std::string text = absl::StrCat(
      "Predictions", hardware.on_gpu ? " (Lockstep has not been measured on a GPU)" : "", ":\n");
  for (std::size_t i = 0; i < best.size() && (i == 0 || best[i].fits); ++i) {
    const auto& [recipe, memory, time, broken_rules, fits] = best[i];
    const auto tokens = static_cast<double>(recipe.work.samples_per_step * recipe.work.seq_len);
    std::vector<std::string> shares;
    for (const auto& [name, share] : kShares) {
      if (const double percent = 100 * time.*share / time.total(); percent >= 0.5)
        shares.push_back(absl::StrFormat("%s %.0f%%", name, percent));
    }
    absl::StrAppendFormat(&text, "%d. %s\n   %.4g s a step, %.0f tokens/s a rank, in %s\n   %s\n",
                          i + 1, layout_of(recipe), time.total(),
                          tokens / time.total() / recipe.ranks, size_of(memory.total()),
                          absl::StrJoin(shares, ", "));
    for (const std::string_view rule : broken_rules)
      absl::StrAppend(&text, "   It breaks a rule: ", rule, ".\n");
  }
  return text;
}

std::string describe_memory(const Plan& plan, const Hardware& hardware) {
  const Memory& memory = plan.memory;
  std::string text = "Memory per rank, predicted:\n";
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

std::string describe_remedies(const transformer::ModelConfig& config, const Question& question,
                              const Plan& smallest) {
  const Hardware& hardware = question.hardware;
  const double least = smallest.memory.total();
  std::string text =
      absl::StrCat("Nothing fits: the smallest recipe needs ", size_of(least), " per rank, and ",
                   size_of(hardware.usable()), " of ", size_of(hardware.memory),
                   " is usable.\nAny one of these would do:\n");
  const auto offer = [&](const Question& other, const std::string& change) {
    const bool fits = search(other).fits();
    if (fits) absl::StrAppend(&text, "  ", change, "\n");
    return fits;
  };
  Question other = question;
  const double mib = std::ceil(least / hardware.usable() * hardware.memory / kMib) + 1;
  other.hardware.memory = mib * kMib;
  offer(other, absl::StrFormat("--memory=%.0fMiB", mib));
  for (other = question; (other.hardware.ranks *= 2) <= kMostRanks;) {
    if (offer(other, absl::StrCat(hardware.on_gpu ? "--gpus=" : "--cpu_ranks=",
                                  other.hardware.ranks, " --per_node=", hardware.ranks_per_node)))
      break;
  }
  other = question;
  other.hardware.has_disk = true;
  offer(other, "--offload_dir=FOLDER, on a fast local disk");
  for (other = question; (other.work.seq_len /= 2) >= 16;) {
    if (offer(other, absl::StrCat("--seq_len=", other.work.seq_len, ", which changes convergence")))
      break;
  }
  other = question;
  other.model = ModelSize(config, 16);
  if (!question.model.is_frozen) offer(other, "--goal=lora, which changes convergence");
  return text;
}

}  // namespace lockstep::internal::cli
