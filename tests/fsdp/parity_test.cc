// Sharded training gives the weights of an unsharded run.

#include "lockstep/tests/support/ranks.h"
#include "lockstep/tests/support/scenario.h"

namespace lockstep::testing {
namespace {

class Parity : public ::testing::TestWithParam<int> {
 protected:
  static void check(const ModelFactory& model) {
    expect_parity_on_ranks({.model = model, .epochs = {even_epoch()}, .clip = 0.5});
  }
  static Epoch even_epoch(int micro_batches = 1) {
    return make_epoch(std::vector(GetParam(), 4), micro_batches);
  }
};
INSTANTIATE_TEST_SUITE_P(Ranks, Parity, ::testing::Values(1, 2, 3, 4));

TEST_P(Parity, Gpt) { check(make_gpt); }
TEST_P(Parity, TransformerEncoder) { check(make_transformer_encoder); }
TEST_P(Parity, Lstm) { check(make_lstm); }
TEST_P(Parity, Convolutions) { check(make_convolutional); }
TEST_P(Parity, OddShapes) { check(make_odd_shapes); }
TEST_P(Parity, ABlockUsedTwiceAndAViewWrittenInPlace) { check(make_reusing); }
TEST_P(Parity, TiedWeightsAndASharedModule) { check(make_tied); }

TEST_P(Parity, PlainBackwardWithoutClipping) {
  expect_parity_on_ranks(
      {.model = make_gpt, .epochs = {even_epoch()}, .divisor = Divisor::kContributors});
}

TEST_P(Parity, Accumulation) {
  for (const bool sync_last_only : {false, true}) {
    expect_parity_on_ranks(
        {.model = make_gpt, .epochs = {even_epoch(3)}, .sync_last_only = sync_last_only});
  }
}

TEST(Parity, StockOptimizersWithState) {
  on_ranks(3, [](const World& world) {
    for (const auto kind : {OptimizerKind::kMomentum, OptimizerKind::kAdam, OptimizerKind::kRmsprop,
                            OptimizerKind::kAdagrad}) {
      SCOPED_TRACE(static_cast<int>(kind));
      expect_parity(world, {.model = make_odd_shapes,
                            .epochs = {make_epoch({4, 2, 3})},
                            .optimizer = kind,
                            .clip = 1});
    }
  });
}

TEST(Parity, AnyChoiceOfUnitsAndBudget) {
  const std::vector<ShardOptions> choices{
      ShardOptions(), ShardOptions().min_unit_elements(1),
      ShardOptions().min_unit_elements(1).gather_budget_bytes(0),
      ShardOptions().min_unit_elements(700).gather_budget_bytes(1 << 20)};
  for (const ShardOptions& choice : choices) {
    expect_parity_on_ranks({.model = make_gpt,
                            .epochs = {make_epoch({3, 3})},
                            .configure = [&](ShardOptions& options) { options = choice; }});
  }
}

}  // namespace
}  // namespace lockstep::testing
