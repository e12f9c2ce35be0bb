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

// Those of the best plan, each with why its nearest rivals lost.
std::vector<Choice> choices_of(const Question& question, const Answer& answer);
std::string describe(const std::vector<Choice>& choices);
// The best plans, where their time goes, and the rules that they break.
std::string describe(const std::vector<Plan>& best, const Hardware& hardware);
std::string describe_memory(const Plan& plan, const Hardware& hardware);
// For when nothing fits, not even `smallest`: each change that alone would make something fit.
std::string describe_remedies(const transformer::ModelConfig& config, const Question& question,
                              const Plan& smallest);

}  // namespace lockstep::internal::cli
