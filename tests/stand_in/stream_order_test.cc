// Each kind of wait in the engine is needed, and the stand-in GPU notices when it is missing.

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
  for (const Outcome& outcome : launch_world({2}, exercise_every_edge, {.dropped_edge = edge})) {
    output += outcome.output;
  }
  return output;
}

TEST(StreamOrder, HoldsWithEveryWaitInPlace) { EXPECT_EQ(violations_without({}), ""); }

TEST(StreamOrder, EachKindOfRemovedWaitIsAFault) {
  for (std::size_t edge = 0; edge < internal::kEdgeCount; ++edge) {
    EXPECT_THAT(violations_without(static_cast<Edge>(edge)), ::testing::HasSubstr("stand-in GPU: "))
        << "without edge " << edge;
  }
}

}  // namespace
}  // namespace lockstep::testing
