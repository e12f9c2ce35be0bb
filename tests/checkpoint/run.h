#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "lockstep/lockstep.h"
#include "lockstep/tests/support/ranks.h"
#include "lockstep/tests/support/scenario.h"

namespace lockstep::testing {

// A sharded run with a Checkpointer, and beside it the reference.
struct TrainingRun {
  // Every step has this many batches, however many ranks share them.
  static constexpr int kBatches = 4;

  explicit TrainingRun(const World& world, const ModelFactory& factory = make_gpt,
                       OptimizerKind kind = OptimizerKind::kAdamW,
                       const std::function<void(ShardOptions&)>& configure = {});

  // Trains until the optimizer has taken `steps`.
  void train_to(std::int64_t steps);
  // Expects the weights that the reference has after as many steps as the optimizer has taken.
  void expect_reference();

  World world;
  Twins twins;
  Optimizer optimizer;
  Checkpointer checkpointer;
  std::unique_ptr<torch::optim::Optimizer> reference;
  std::int64_t reference_steps = 0;
};

// Runs once, with delayed streams, and expects every rank to succeed.
void once_on_ranks(int ranks, const RankBody& body);

// The bytes of each tensor in a checkpoint, without those of single ranks.
std::map<std::string, std::string> stored_tensors(const std::filesystem::path& checkpoint);
// Sorted, hidden ones included.
std::vector<std::string> names_in(const std::filesystem::path& folder);

}  // namespace lockstep::testing
