// A ZeRO-3 training loop on simulated ranks. It asks the sequencer for what the engine would, and
// no data moves.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

namespace lockstep::testing {

struct SimulatedJob {
  int ranks = 0;
  int units = 0;
  double hop_seconds = 0;
  // After that many, the rank joins.
  std::function<int(int rank)> steps;
  std::function<double(int rank, int step)> compute_seconds;
};

struct SimulatedStep {
  std::int64_t rounds = 0;
  // How much longer the step took than its slowest rank's compute.
  double agreement_seconds = 0;
};

// Each step is clipped. Throws unless all ranks launch the same collectives in the same order.
std::vector<SimulatedStep> run_simulated(const SimulatedJob& job);

}  // namespace lockstep::testing
