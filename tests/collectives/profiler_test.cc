#include "lockstep/collectives/profiler.h"

#include <ATen/ops/ones.h>

#include <thread>

#include "lockstep/tests/support/ranks.h"

namespace lockstep::testing {
namespace {

TEST(Profiler, CountsTheWaitForALateRankOnce) {
  on_ranks(2, [](const World& world) {
    Profiler profiler(world);
    // Rank 1 leaves this barrier after rank 0 has entered it, and so after the profiler's start.
    world.barrier();
    if (world.rank() == 1) std::this_thread::sleep_for(std::chrono::seconds(1));
    world.all_reduce(at::ones({1}));
    const double exposed = profiler.take_exposed_time().count();
    EXPECT_GT(exposed, world.rank() == 0 ? 0.2 : 0);
    EXPECT_EQ(profiler.take_exposed_time().count(), 0);
  });
}

TEST(Profiler, MisuseLeavesTheWorldUsable) {
  on_ranks(2, [](const World& world) {
    {
      Profiler untraced(world);
      EXPECT_THAT([&] { const Profiler second(world); }, throws("has a Profiler already"));
      EXPECT_THAT([&] { untraced.save_trace("trace.json"); }, throws("ProfilerOptions::trace"));
    }
    Profiler traced(world, ProfilerOptions().trace(true));
    EXPECT_THAT([&] { traced.save_trace("/dev/full"); }, throws("'/dev/full': No space left"));
    world.barrier();
  });
}

}  // namespace
}  // namespace lockstep::testing
