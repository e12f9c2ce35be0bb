// A training run, described once and carried out twice: sharded, and by the *reference*, which is
// one unsharded model with stock libtorch optimizers that is given every rank's batches.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "lockstep/collectives/world.h"
#include "lockstep/fsdp/optim/optimizer.h"
#include "lockstep/fsdp/sharded_model.h"
#include "lockstep/tests/support/models.h"

namespace lockstep::testing {

using Window = std::vector<Batch>;      // One rank's micro-batches for one step.
using RankEpoch = std::vector<Window>;  // A rank joins after its last window.
using Epoch = std::vector<RankEpoch>;   // By team.

// `steps[r]` windows for rank r, each of `micro_batches` batches of 1 to 4 items.
Epoch make_epoch(const std::vector<int>& steps, int micro_batches = 1, std::uint64_t seed = 1);

// Adam alone would hide a wrongly scaled gradient.
enum class OptimizerKind : std::uint8_t {
  kSgd,
  kAdamW,
  kMomentum,
  kAdam,
  kRmsprop,
  kAdagrad,
  kLamb,
  kLambPerTensor,
  kMuon,  // With AdamW for vectors.
};
enum class Divisor : std::uint8_t { kWeight, kContributors, kWorldSize };

struct Scenario {
  int team_size() const { return stages * context_size * tensor_size; }

  ModelFactory model;
  std::vector<Epoch> epochs;
  OptimizerKind optimizer = OptimizerKind::kSgd;
  Divisor divisor = Divisor::kWeight;
  std::optional<double> clip{};
  Schedule schedule{};
  bool sync_last_only = false;  // Of a window's backwards.
  bool all_reduce_last_only = false;
  int replicas = 1;
  int tensor_size = 1;  // More than one needs a model with a plan.
  int context_size = 1;
  std::int64_t token_dimension = 0;            // Of the model's input.
  std::optional<PipelineSchedule> pipeline{};  // It needs a model with layers, and weights.
  int stages = 1;
  int expert_ranks = 1;
  // The reference computes gradients on a copy in this dtype. Both sides sum them in double.
  std::optional<at::ScalarType> compute_dtype{};
  double tolerance = 1e-9;
  // The reference differentiates a copy of the model that has the updates added to its weights.
  std::optional<LoraOptions> lora{};
  // Adjusts the model's own choice of units.
  std::function<void(ShardOptions&)> configure{};
  // Runs on each active rank, between forward and backward.
  std::function<void(const World&, std::size_t epoch, std::size_t step)> in_each_step{};
};

struct Trained {
  TestModel model;
  ShardedModel sharded;
};

// Collective. Runs the scenario, and expects the reference's weights, gradient norms and step
// count.
Trained expect_parity(const World& world, const Scenario& scenario);
// Starts the ranks too, once with SGD and once with AdamW.
void expect_parity_on_ranks(Scenario scenario);

// The pieces, for tests that write their own loop.
struct Twins {
  TestModel plain;
  TestModel model;
  ShardedModel sharded;
};
// Ranks other than 0 seed `model` differently, which sharding must undo.
Twins make_twins(const World& world, const ModelFactory& factory,
                 const std::function<void(ShardOptions&)>& configure = {});
// Matrices and the rest are separate groups, with different options.
std::unique_ptr<torch::optim::Optimizer> make_reference_optimizer(OptimizerKind kind,
                                                                  const TestModel& model);
inline torch::optim::OptimizerParamGroup group_of(std::vector<at::Tensor> parameters,
                                                  const torch::optim::OptimizerOptions& options) {
  return {std::move(parameters), options.clone()};
}
Optimizer make_optimizer(OptimizerKind kind, const ShardedModel& sharded,
                         const std::optional<std::vector<at::Tensor>>& parameters = {});
void expect_same_weights(const TestModel& actual, const TestModel& expected,
                         double tolerance = 1e-9);

}  // namespace lockstep::testing
