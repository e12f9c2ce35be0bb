// Which layouts can run, and which are wise.
#pragma once

#include <string_view>
#include <vector>

#include "lockstep/tools/cli/plan/hardware.h"
#include "lockstep/tools/cli/plan/model_size.h"
#include "lockstep/tools/cli/plan/recipe.h"

namespace lockstep::internal::cli {

// Why the trainer could not run the recipe, or empty.
std::string_view obstacle_to(const Recipe& recipe, const ModelSize& model);

// The rules of thumb that a recipe breaks, if it can run.
std::vector<std::string_view> rules_broken_by(const Recipe& recipe, const ModelSize& model,
                                              const Hardware& hardware);

}  // namespace lockstep::internal::cli
