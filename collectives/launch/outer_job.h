#pragma once

#include <optional>
#include <string>

namespace lockstep::internal {

// With 1, each task of a larger job is meant to form a world of its own.
inline constexpr char kIndependentVariable[] = "LOCKSTEP_INDEPENDENT";

// A sign that a scheduler or a launcher has started this process as one of several tasks.
struct OuterJob {
  std::string sign;  // "PET_NNODES=2"
  int tasks;         // As far as the sign tells.
  bool are_nodes;    // Exactly so many, one on each node.
};

// The one with the most tasks. `with_slurm` is false under mpirun, whose own helpers are a step.
std::optional<OuterJob> find_outer_job(bool with_slurm = true);

// A batch script has SLURM_PROCID too, but is no step, and `srun --pty` gives one task the
// terminal.
bool is_in_slurm_step();

}  // namespace lockstep::internal
