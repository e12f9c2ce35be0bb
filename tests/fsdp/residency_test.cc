#include "lockstep/fsdp/paging/residency.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <random>

namespace lockstep::internal {
namespace {

using ::testing::ElementsAre;

// Drives the policy as the pager does, on a root and `blocks` blocks.
class Simulation {
 public:
  explicit Simulation(int blocks, std::optional<std::int64_t> budget = {})
      : blocks_(blocks), residency_(traits(blocks), budget) {}

  void use(Direction direction, int unit) {
    residency_.pin(unit);
    if (!residency_.is_resident(unit)) {
      load(unit, residency_.make_room(unit));
      misses.push_back(unit);
    }
    if (const auto next = residency_.visit({direction, unit})) {
      if (const auto room = residency_.make_room(next->unit); room.fits) load(next->unit, room);
    }
    EXPECT_TRUE(residency_.is_resident(unit));
    residency_.unpin(unit);
  }

  // Touches the root between all blocks.
  void train_step() {
    misses.clear();
    loads = 0;
    for (int block = 1; block <= blocks_; ++block) {
      use(Direction::kForward, 0);
      use(Direction::kForward, block);
    }
    for (int block = blocks_; block >= 0; --block) use(Direction::kBackward, block);
    for (int unit = 0; unit <= blocks_; ++unit) {
      if (residency_.is_resident(unit)) residency_.remove(unit);
    }
    residency_.end_pass();
  }

  std::vector<int> misses;
  int loads = 0;
  std::int64_t peak = 0;

 private:
  static std::vector<Residency::UnitTraits> traits(int blocks) {
    std::vector<Residency::UnitTraits> units(blocks + 1, {10});
    units[0] = {100, true};
    return units;
  }

  void load(int unit, const Residency::Room& room) {
    for (const int victim : room.victims) residency_.remove(victim);
    residency_.add(unit);
    ++loads;
    peak = std::max(peak, residency_.resident_bytes());
  }

  int blocks_;
  Residency residency_;
};

TEST(Residency, FromTheSecondStepOnOnlyTheRootIsNotPrefetched) {
  Simulation simulation(6);
  simulation.train_step();
  for (int step = 0; step < 3; ++step) {
    simulation.train_step();
    EXPECT_THAT(simulation.misses, ElementsAre(0));
    // The last two blocks of the forward are still there for the backward.
    EXPECT_EQ(simulation.loads, 1 + 6 + 4);
  }
  EXPECT_EQ(simulation.peak, 120);
}

TEST(Residency, ABudgetOfOneUnitLeavesRoomToPrefetchOnlyTheFirst) {
  Simulation simulation(3, 10);
  simulation.train_step();
  simulation.train_step();
  EXPECT_THAT(simulation.misses, ElementsAre(0, 2, 3, 2, 1));
  EXPECT_EQ(simulation.peak, 110);
}

TEST(Residency, ABudgetForEverythingGathersEachUnitOnce) {
  Simulation simulation(5, 50);
  simulation.train_step();
  simulation.train_step();
  EXPECT_EQ(simulation.loads, 6);
}

TEST(Residency, AnyOrderOfUseStaysWithinTheBudget) {
  std::mt19937 random(5);
  Simulation simulation(9, 35);
  for (int i = 0; i < 5000; ++i) {
    simulation.use(static_cast<Direction>(random() % 2), static_cast<int>(random() % 10));
  }
  EXPECT_EQ(simulation.peak, 130);
}

}  // namespace
}  // namespace lockstep::internal
