// How long collectives take, from where their ranks are.
#pragma once

#include "lockstep/tools/cli/plan/hardware.h"

namespace lockstep::internal::cli {

// In seconds.
struct Traffic {
  double wire = 0;  // Compute can go on meanwhile.
  double core = 0;  // On a CPU, the copying that takes compute's place.

  Traffic operator+(const Traffic& other) const { return {wire + other.wire, core + other.core}; }
  Traffic operator*(double times) const { return {wire * times, core * times}; }
};

// So many ranks, each `stride` after the last. All such groups work at once.
struct RankGroup {
  int size;
  int stride;
};

// An all-gather or a reduce-scatter of `bytes` in all. An all-reduce is two.
Traffic gather_traffic(const Hardware& hardware, RankGroup group, double bytes);
// Each rank sends `bytes`, in equal parts to all.
Traffic all_to_all_traffic(const Hardware& hardware, RankGroup group, double bytes);
// Each rank sends `bytes` to the next.
Traffic ring_traffic(const Hardware& hardware, RankGroup group, double bytes);

}  // namespace lockstep::internal::cli
