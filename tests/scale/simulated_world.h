// Thousands of ranks in one thread, each with the real sequencer. Only the wires are simulated: a
// round goes up and down the real tree's shape, and every hop takes a given time.
#pragma once

#include <functional>

#include "lockstep/collectives/control/sequencer.h"

namespace lockstep::testing {

struct SimulatedRank {
  int rank;
  internal::Channel& channel;
  internal::Sequencer& sequencer;
  double& clock;  // In seconds. Add to it to compute.
};

// Runs `body` as each rank. Throws what one throws, or if some end while others wait for them. The
// time that merging ballots really takes is added to the hops'.
void simulate_world(int ranks, double hop_seconds,
                    const std::function<void(const SimulatedRank&)>& body);

}  // namespace lockstep::testing
