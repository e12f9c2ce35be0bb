// What is held whole stays within the budget, and is prefetched.

#include <c10/core/GradMode.h>

#include "lockstep/collectives/world_access.h"
#include "lockstep/tests/support/ranks.h"
#include "lockstep/tests/support/scenario.h"

namespace lockstep::testing {
namespace {

// A weight and a bias of width 64, in double precision.
constexpr std::int64_t kUnitBytes = ((64 * 64) + 64) * 8;

ShardStats train(const World& world, int depth, int steps,
                 std::optional<std::int64_t> budget = {}) {
  return expect_parity(
             world,
             {.model = [=] { return make_mlp(depth, 64); },
              .epochs = {make_epoch({steps, steps})},
              .clip = 1,
              .configure = [=](ShardOptions& options) { options.gather_budget_bytes(budget); }})
      .sharded.stats();
}

TEST(Memory, GatheredBytesDoNotGrowWithDepth) {
  on_ranks(2, [](const World& world) {
    for (const int depth : {4, 16, 48}) {
      const ShardStats stats = train(world, depth, 3);
      EXPECT_EQ(stats.peak_gathered_bytes, 2 * kUnitBytes) << depth;
      // Two units of parameters, and two of gradients unless those are read where they lie.
      const bool stages = !internal::WorldAccess::runtime(world).transport().sums_fragments();
      EXPECT_EQ(stats.buffer_bytes, (stages ? 4 : 2) * kUnitBytes) << depth;
      EXPECT_EQ(stats.parameter_bytes, depth * kUnitBytes / 2);
      EXPECT_EQ(stats.gradient_bytes, depth * kUnitBytes / 2);
    }
  });
}

TEST(Memory, TheBudgetIsKept) {
  on_ranks(2, [](const World& world) {
    for (const int units : {1, 3, 5}) {
      EXPECT_EQ(train(world, 12, 3, (units * kUnitBytes) + 100).peak_gathered_bytes,
                units * kUnitBytes);
    }
  });
}

TEST(Memory, ASteadyStepPrefetchesAllButItsFirstUnit) {
  on_ranks(2, [](const World& world) {
    const ShardStats before = train(world, 10, 3);
    const ShardStats after = train(world, 10, 4);
    // Backward needs neither the two units that forward left nor, with no input gradient, the
    // first.
    EXPECT_EQ(after.gathers - before.gathers, 10 + 7);
    EXPECT_EQ(after.prefetches - before.prefetches, 10 + 7 - 1);
    EXPECT_EQ(after.reduces - before.reduces, 10);
  });
}

TEST(Memory, ViewsGatherNothing) {
  on_ranks(2, [](const World& world) {
    const auto [plain, model, sharded] = make_twins(world, [] { return make_mlp(); });
    const at::Tensor view = model.parameter("1.weight").detach().t()[2].unsqueeze(0);
    EXPECT_EQ(sharded.stats().gathers, 0);
    EXPECT_TRUE(is_close(view, plain.parameter("1.weight").t()[2].unsqueeze(0)));
  });
}

TEST(Memory, AScopeGivesItsUnitsBack) {
  on_ranks(2, [](const World& world) {
    const auto [plain, model, sharded] = make_twins(world, [] { return make_mlp(6, 64); });
    {
      const UnshardScope scope = sharded.unshard();
      EXPECT_EQ(sharded.stats().gathered_bytes, 6 * kUnitBytes);
    }
    EXPECT_LE(sharded.stats().gathered_bytes, 2 * kUnitBytes);
    EXPECT_LE(sharded.stats().buffer_bytes, 4 * kUnitBytes);
  });
}

}  // namespace
}  // namespace lockstep::testing
