// The engine's multi-rank tests run under the stream-order checker. This shows that it has teeth.

#include <algorithm>

#include "lockstep/tests/support/ranks.h"
#include "lockstep/tests/support/scenario.h"

namespace lockstep::testing {
namespace {

using internal::Edge;

void exercise_every_edge(const World& world) {
  {
    const Trained trained = expect_parity(
        world, {.model = [] { return make_mlp(4); }, .epochs = {make_epoch({3, 1})}, .clip = 1});
    Optimizer optimizer = make_optimizer(OptimizerKind::kSgd, trained.sharded);
    trained.model.loss({}).backward();
    // Rank 1 only serves these, so nothing else makes it wait before the step, or before the free.
    if (world.rank() == 0) trained.model.loss({});
    optimizer.step();
    if (world.rank() == 0) trained.model.loss({});
  }
  expect_parity(world,
                {.model = [] { return make_mlp(2); },
                 .epochs = {make_epoch({1, 1})},
                 .configure = [](ShardOptions& options) { options.offload(CPUOffloadPolicy()); }});
  world.barrier();
}

std::string violations_without(std::optional<Edge> edge) {
  std::string output;
  const WorldSetup setup{
      .options = test_options().device_type(c10::kCPU).transport(TransportKind::kGloo),
      .mode = StreamMode::kImmediate,
      .dropped_edge = edge};
  for (const Outcome& outcome : launch_world({2}, exercise_every_edge, setup))
    output += outcome.output;
  return output;
}

TEST(StreamOrder, HoldsWithEveryWaitInPlace) { EXPECT_EQ(violations_without({}), ""); }

TEST(StreamOrder, TheCheckerCatchesEachKindOfRemovedWait) {
  const std::vector<std::pair<Edge, const char*>> expected{
      {Edge::kShardWritten, "'gather' on the gather stream .reads[^\n]* after 'step'"},
      {Edge::kShardRead, "'step' on the compute stream[^\n]* after 'gather'[^\n]*reads"},
      {Edge::kGathered, "'operator' on the compute stream[^\n]* after 'gather'"},
      {Edge::kGradientReady, "'reduce' on the reduce stream[^\n]* after 'stage'"},
      {Edge::kReduced, "'norm' on the compute stream[^\n]* after 'reduce'"},
      {Edge::kBufferReused, "'gather' on the gather stream[^\n]* after 'poison'"},
      {Edge::kBufferFreed, "'free' on the compute stream[^\n]* on the gather stream"},
      {Edge::kOperandReady, "'norm' on the reduce stream[^\n]* after 'operand'"},
      {Edge::kFetched, "'gather' on the gather stream[^\n]* after 'fetch'"},
      {Edge::kStoreReady, "'store' on the store stream[^\n]* after 'reduce'"},
      {Edge::kResultReady, "'fill shard' on the compute stream[^\n]* after 'broadcast'"},
  };
  ASSERT_EQ(expected.size(), internal::kEdgeCount);
  for (const auto& [edge, pattern] : expected) {
    EXPECT_THAT(violations_without(edge), ::testing::ContainsRegex(pattern));
  }
}

}  // namespace
}  // namespace lockstep::testing
