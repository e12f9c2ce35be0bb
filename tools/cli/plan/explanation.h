// A plan, in words and in the trainer's flags.
#pragma once

#include <string>
#include <vector>

#include "lockstep/tools/cli/plan/planner.h"

namespace lockstep::internal::cli {

struct Choice {
  std::string flag;
  bool changes_convergence;
  std::string reason;
};

// Those that follow from the hardware.
std::vector<Choice> choices_of(const Plan& plan, const ModelSize& model, const Hardware& hardware);
std::string describe(const std::vector<Choice>& choices);
std::string describe(const Plan& plan, const Hardware& hardware);
// For when nothing fits: each change that alone would make something fit.
std::string describe_remedies(const transformer::ModelConfig& config, std::int64_t lora_rank,
                              const Hardware& hardware, const Work& work);

}  // namespace lockstep::internal::cli
