// Prints what agreement and a pipeline's schedules cost on simulated ranks.

#include <algorithm>
#include <iostream>
#include <random>
#include <vector>

#include "absl/strings/str_format.h"
#include "lockstep/fsdp/stages/simulator.h"
#include "lockstep/tests/scale/simulated_job.h"

namespace {

using lockstep::testing::SimulatedStep;

constexpr double kHopSeconds = 25e-6;
constexpr int kUnits = 33;
constexpr int kStages = 16;
constexpr int kMicroBatches = 64;
constexpr double kForwardSeconds = 0.01;

// One rank in a hundred takes a fifth longer, and each step it is others.
double slowness(int rank, int step) {
  std::minstd_rand dice((rank * 1000) + step + 1);
  dice.discard(2);
  return dice() % 100 == 0 ? 1.2 : 1;
}

// The median of three steps.
std::string cell(std::vector<SimulatedStep> steps) {
  std::ranges::sort(steps, {}, &SimulatedStep::agreement_seconds);
  const SimulatedStep& step = steps[steps.size() / 2];
  return absl::StrFormat("%.2f ms, %d rounds", step.agreement_seconds * 1e3, step.rounds);
}

// Six even steps, three with stragglers, and then a quarter of the ranks join.
void print_agreement(int ranks) {
  const std::vector<SimulatedStep> steps = lockstep::testing::run_simulated(
      {.ranks = ranks,
       .units = kUnits,
       .hop_seconds = kHopSeconds,
       .steps = [](int rank) { return rank % 4 == 1 ? 9 : 18; },
       .compute_seconds =
           [](int rank, int step) { return step >= 6 && step < 9 ? slowness(rank, step) : 1; }});
  const auto from = [&](int first, int count) {
    return cell({steps.begin() + first, steps.begin() + first + count});
  };
  std::cout << absl::StrFormat("| %d | %s | %s | %s | %s | %s |\n", ranks, from(0, 1), from(3, 3),
                               from(6, 3), from(9, 1), from(15, 3));
}

void print_schedules(int ranks) {
  using enum lockstep::PipelineSchedule;
  std::cout << "| " << ranks;
  for (const lockstep::PipelineSchedule schedule : {kGPipe, k1F1B, kInterleaved, kZeroBubble}) {
    const int legs = schedule == kInterleaved ? 2 * kStages : kStages;
    const auto timetable =
        lockstep::internal::make_timetable(schedule, kStages, legs, kMicroBatches);
    const double each = kForwardSeconds * kStages / legs;
    lockstep::internal::TaskCosts costs{each, each, each, kHopSeconds};
    const double even = simulate(timetable, costs).span;
    double slowest = 0;
    for (int first = 0; first < ranks; first += kStages) {
      costs.slowness.clear();
      for (int stage = 0; stage < kStages; ++stage)
        costs.slowness.push_back(slowness(first + stage, 0));
      slowest = std::max(slowest, simulate(timetable, costs).span);
    }
    const double work = 3 * kForwardSeconds * kMicroBatches;
    std::cout << absl::StrFormat(" | %.2f×, %.2f×", even / work, slowest / work);
  }
  std::cout << " |\n";
}

}  // namespace

int main() {
  std::cout
      << "| Ranks | First step | Steady | With stragglers | As a quarter join | After that |\n"
         "|---|---|---|---|---|---|\n";
  for (const int ranks : {1024, 16384}) print_agreement(ranks);
  std::cout << "\n| Ranks | GPipe | 1F1B | Interleaved | Zero-bubble |\n|---|---|---|---|---|\n";
  for (const int ranks : {1024, 16384}) print_schedules(ranks);
}
