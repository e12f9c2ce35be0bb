#include "lockstep/collectives/launch/outer_job.h"

#include <unistd.h>
#include <array>

#include <algorithm>
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "lockstep/collectives/launch/environment.h"

namespace lockstep::internal {
namespace {

constexpr std::array kSizes{
    "OMPI_COMM_WORLD_SIZE", "PMI_SIZE",      "MV2_COMM_WORLD_SIZE", "PALS_LOCAL_SIZE",
    "JSM_NAMESPACE_SIZE",   "FLUX_JOB_SIZE", "HOROVOD_SIZE",        "AWS_BATCH_JOB_NUM_NODES"};
constexpr std::array kRanks{"PET_NODE_RANK", "PMI_RANK", "PMIX_RANK", "PALS_RANKID"};

}  // namespace

std::optional<OuterJob> find_outer_job(bool with_slurm) {
  if (text_variable(kIndependentVariable) == "1") return std::nullopt;
  std::optional<OuterJob> largest;
  const auto consider = [&](const char* name, int add, bool are_nodes) {
    const std::string text = text_variable(name).value_or("");
    const std::size_t colon = text.find(':');  // An elastic job has MIN:MAX.
    int number = 0;
    if (!absl::SimpleAtoi(text.substr(colon == std::string::npos ? 0 : colon + 1), &number) ||
        number <= (largest ? largest->tasks : 1) - add)
      return;
    largest = {absl::StrCat(name, "=", text), std::min(number, 1 << 30) + add,
               are_nodes && colon == std::string::npos};
  };
  consider("PET_NNODES", 0, /*are_nodes=*/true);
  if (with_slurm && is_in_slurm_step()) {
    consider("SLURM_STEP_NUM_TASKS", 0,
             text_variable("SLURM_STEP_NUM_TASKS") == text_variable("SLURM_STEP_NUM_NODES"));
  }
  for (const char* name : kSizes) consider(name, 0, /*are_nodes=*/false);
  for (const char* name : kRanks) consider(name, 1, /*are_nodes=*/false);
  return largest;
}

bool is_in_slurm_step() {
  // A step that is started from such a shell inherits the variable, but has pipes.
  const bool has_terminal =
      text_variable("SLURM_PTY_PORT") && (isatty(0) + isatty(1) + isatty(2) > 0);
  return text_variable("SLURM_STEP_NUM_TASKS") && !has_terminal;
}

}  // namespace lockstep::internal
