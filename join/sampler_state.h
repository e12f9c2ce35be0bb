// What is behind a DistributedSampler. A *pass* deals what is left of an epoch's order to the ranks
// in turn.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "lockstep/collectives/control/comparisons.h"
#include "lockstep/join/distributed_sampler.h"

namespace lockstep::internal {

// The places that have been used, in the epochs' orders laid end to end. Ranks that advance at
// different rates leave gaps, which a SamplerPosition cannot hold.
struct UsedSamples {
  SamplerPosition position{};  // Of the first gap.
  std::vector<bool> later{};   // From there up to the last place that has been used.
};

// How far one team has come.
struct TeamProgress {
  std::uint64_t epoch;
  std::size_t samples;  // Of its pass. It may have fewer.
};

struct SamplerState {
  static SamplerState& of(const DistributedSampler& sampler) { return *sampler.state_; }

  // How many samples this rank's first `batches` of the pass have, if it does not run out.
  std::size_t samples_in(std::size_t batches) const;
  UsedSamples after(std::span<const TeamProgress> by_team) const;
  // The same, if all have come as far as this rank. Throws if they cannot have.
  SamplerPosition after_equal(std::size_t batches) const;
  // Makes the next pass start there.
  void seek(UsedSamples used);
  void begin_pass();
  // Whether `start` has that place of that epoch's order.
  bool was_used(std::uint64_t in_epoch, std::size_t place) const;

  std::size_t size;
  std::size_t team;  // Without a mesh, each rank is a team.
  std::size_t teams;
  bool leads_team;
  SamplerOptions options;
  std::shared_ptr<Compared> order;
  std::shared_ptr<Compared> first_batch_size;

  UsedSamples start{};  // Of the last seek, and so the same on all ranks.
  std::uint64_t epoch = 0;
  bool begun = false;  // If not, `epoch` is that of the next pass.
  std::vector<std::size_t> mine{};
  std::vector<std::size_t> batch_ends{};  // In `mine`, of those handed out. The last may overshoot.
  std::size_t batch_size = 0;
};

}  // namespace lockstep::internal
