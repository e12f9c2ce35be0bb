// Every strategy is the one engine with other settings, and gives the reference's weights.

#include <array>
#include <cmath>
#include <limits>
#include <set>

#include "lockstep/tests/support/ranks.h"
#include "lockstep/tests/support/scenario.h"

namespace lockstep::testing {
namespace {

struct Layout {
  Strategy strategy;
  int replicas = 1;
  std::optional<int> reshard_group_size{};
};

constexpr std::array<Layout, 7> kLayouts{{{Strategy::kZero3},
                                          {Strategy::kZero2},
                                          {Strategy::kZero1},
                                          {Strategy::kDdp},
                                          {Strategy::kZero3, 2},
                                          {Strategy::kZero1, 2},
                                          {Strategy::kZero3, 1, 2}}};
constexpr std::array<std::optional<at::ScalarType>, 3> kPrecisions{std::nullopt, at::kBFloat16,
                                                                   at::kHalf};
enum Accumulation : std::uint8_t { kNone, kSyncAlways, kSyncLast, kAllReduceLast };

// An index into each of: layouts, precisions, recomputation, accumulation, uneven data.
using Row = std::array<std::size_t, 5>;
constexpr Row kLevels{kLayouts.size(), kPrecisions.size(), 2, 4, 2};

using Pairs = std::set<std::array<std::size_t, 4>>;

Pairs pairs_in(const Row& row) {
  Pairs pairs;
  for (std::size_t a = 0; a < row.size(); ++a) {
    for (std::size_t b = 0; b < a; ++b) pairs.insert({a, row[a], b, row[b]});
  }
  return pairs;
}

// Greedily picks rows until every two settings have met in one.
std::vector<Row> pairwise_rows() {
  std::vector<Row> all(1);
  for (std::size_t factor = 0; factor < kLevels.size(); ++factor) {
    for (Row row : std::exchange(all, {})) {
      for (; row[factor] < kLevels[factor]; ++row[factor]) all.push_back(row);
    }
  }
  std::vector<Row> chosen;
  for (Pairs covered;;) {
    const auto gain = [&](const Row& row) {
      return std::ranges::count_if(pairs_in(row),
                                   [&](const auto& p) { return !covered.contains(p); });
    };
    const Row best = std::ranges::max(all, {}, gain);
    if (gain(best) == 0) return chosen;
    covered.merge(pairs_in(chosen.emplace_back(best)));
  }
}

Scenario scenario_of(const Row& row) {
  const auto [layout, precision, recompute, accumulation, uneven] = row;
  const Layout chosen = kLayouts.at(layout);
  return {.model = [on = recompute == 1] { return make_residual(on); },
          .epochs = {make_epoch(uneven == 1 ? std::vector{2, 3, 0, 1} : std::vector(4, 3),
                                accumulation == kNone ? 1 : 2)},
          .clip = 1,
          .sync_last_only = accumulation == kSyncLast,
          .all_reduce_last_only = accumulation == kAllReduceLast,
          .replicas = chosen.replicas,
          .compute_dtype = kPrecisions.at(precision),
          .configure =
              [chosen](ShardOptions& options) {
                options.strategy(chosen.strategy).reshard_group_size(chosen.reshard_group_size);
              }};
}

TEST(Strategies, PairwiseWithPrecisionRecomputationAccumulationAndUnevenData) {
  const std::vector<Row> rows = pairwise_rows();
  ASSERT_GE(rows.size(), kLayouts.size() * 4);
  on_ranks(4, [&](const World& world) {
    for (const Row& row : rows) {
      SCOPED_TRACE(::testing::PrintToString(row));
      Scenario scenario = scenario_of(row);
      for (const OptimizerKind kind : {OptimizerKind::kSgd, OptimizerKind::kAdamW}) {
        scenario.optimizer = kind;
        expect_parity(world, scenario);
      }
    }
  });
}

TEST(Strategies, ShardAndSendWhatTheirNamesSay) {
  static constexpr std::int64_t kUnits = 5;
  static constexpr std::int64_t kBytes = kUnits * ((64 * 64) + 64) * 8;
  on_ranks(2, [](const World& world) {
    // After two backwards, and before their step.
    const auto stats_of = [&](Strategy strategy) {
      const auto [plain, model, sharded] = make_twins(
          world, [] { return make_mlp(kUnits, 64); },
          [&](ShardOptions& options) { options.strategy(strategy); });
      for (int i = 0; i < 2; ++i) model.loss({}).backward();
      const ShardStats stats = sharded.stats();
      return std::tuple(stats.parameter_bytes, stats.gathered_bytes, stats.unreduced_bytes,
                        stats.reduces, stats.gathers > kUnits ? -1 : stats.gathers);
    };
    EXPECT_EQ(stats_of(Strategy::kZero3), std::tuple(kBytes / 2, 0, 0, 2 * kUnits, -1));
    EXPECT_EQ(stats_of(Strategy::kZero2), std::tuple(kBytes / 2, kBytes, 0, 2 * kUnits, kUnits));
    EXPECT_EQ(stats_of(Strategy::kZero1), std::tuple(kBytes / 2, kBytes, kBytes, 0, kUnits));
    EXPECT_EQ(stats_of(Strategy::kDdp), std::tuple(kBytes, 0, 0, 2 * kUnits, 0));
  });
}

TEST(Strategies, DdpReducesDuringBackwardWithoutBeingGivenUnits) {
  on_ranks(2, [](const World& world) {
    const TestModel model = make_mlp(3, 1024);
    const ShardedModel sharded =
        fully_shard(*model.module, world, ShardOptions().strategy(Strategy::kDdp));
    std::int64_t started = 0;
    model.parameter("0.weight").register_hook([&](const at::Tensor&) {
      started = sharded.stats().reduces;
    });
    model.loss({}).backward();
    EXPECT_EQ(started, 2);
  });
}

TEST(Mesh, ArrangesRanksWithTheLastDimensionConsecutive) {
  on_ranks(6, [](const World& world) {
    const Mesh mesh(world, {{"replicate", 2}, {"shard"}});
    const int first = world.rank() / 3 * 3;
    EXPECT_EQ(mesh.coordinate("shard"), world.rank() % 3);
    EXPECT_THAT(mesh.ranks("shard"), ::testing::ElementsAre(first, first + 1, first + 2));
    EXPECT_THAT(mesh.ranks("replicate"),
                ::testing::ElementsAre(world.rank() % 3, (world.rank() % 3) + 3));
    EXPECT_THAT(mesh.ranks("tensor"), ::testing::ElementsAre(world.rank()));
    expect_parity(world, {.model = make_odd_shapes,
                          .epochs = {make_epoch({3, 1, 0, 2, 3, 1})},
                          .clip = 1,
                          .configure = [&](ShardOptions& options) {
                            options.mesh(Mesh(world, {{"shard", 3}, {"replicate", 2}}));
                          }});
  });
}

TEST(Mesh, ClippingCountsReplicasOnce) {
  on_ranks(4, [](const World& world) {
    const auto [plain, model, sharded] = make_twins(
        world, [] { return make_mlp(1, 32); },
        [&](ShardOptions& options) {
          options.mesh(Mesh(world, {{"replicate", 2}, {"shard", 2}}));
        });
    Optimizer optimizer = make_optimizer(OptimizerKind::kAdamW, sharded);
    const at::Tensor weight = model.parameter("0.weight");
    const auto norm_of = [&](double last) {
      (weight[0][0] * 3 + weight[-1][-1] * last).backward();
      return sharded.clip_grad_norm_(1).item<double>();
    };
    EXPECT_EQ(norm_of(4), 5);
    optimizer.zero_grad();
    EXPECT_FALSE(
        std::isfinite(norm_of(world.rank() == 3 ? std::numeric_limits<double>::infinity() : 4)));
    optimizer.step();
    expect_same_weights(model, plain, 0);
  });
}

TEST(Frozen, WeightsCostNoGradientsAndGatheredBytesDoNotGrowWithDepth) {
  constexpr std::int64_t kAdapterBytes = 2 * 2 * 64 * 8;
  constexpr std::int64_t kUnitBytes = kAdapterBytes + (64 * 64 * 8);
  on_ranks(2, [](const World& world) {
    for (const int depth : {8, 16}) {
      for (const OptimizerKind kind : {OptimizerKind::kSgd, OptimizerKind::kAdamW}) {
        const ShardStats stats = expect_parity(world, {.model = [=] { return make_lora(depth); },
                                                       .epochs = {make_epoch({3, 3})},
                                                       .optimizer = kind})
                                     .sharded.stats();
        EXPECT_EQ(stats.gradient_bytes, depth * kAdapterBytes / 2);
        EXPECT_EQ(stats.reduce_traffic_bytes, 3 * depth * kAdapterBytes);
        EXPECT_EQ(stats.peak_gathered_bytes, 2 * kUnitBytes);
      }
    }
  });
}

}  // namespace
}  // namespace lockstep::testing
