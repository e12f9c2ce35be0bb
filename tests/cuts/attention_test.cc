// Attention and dropout on tensors that are cut along their tokens, heads or rows.

#include <ATen/ATen.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/utils.h>

#include "lockstep/fsdp/cuts/cut_tensor.h"
#include "lockstep/lockstep.h"
#include "lockstep/tests/support/autocast.h"
#include "lockstep/tests/support/dice.h"
#include "lockstep/tests/support/models.h"
#include "lockstep/tests/support/ranks.h"

namespace lockstep::testing {
namespace {

using Tensors = std::vector<at::Tensor>;

void in_context(int ranks, const std::function<void(const ShardedModel&)>& body) {
  on_ranks(ranks, [&](const World& world) {
    const TestModel model = make_mlp();
    body(fully_shard(*model.module, world, ShardOptions().mesh(Mesh(world, {{"context"}}))));
  });
}

at::Tensor leaf(const ShardedModel& sharded, at::IntArrayRef sizes, std::uint64_t seed) {
  return random_values(sizes, seed).to(sharded.world().device()).requires_grad_();
}

void compare(const ShardedModel& sharded, std::uint64_t seed) {
  Dice dice(seed);
  const std::int64_t rows = 1 + dice.below(3);
  // The longer ones have several blocks on each rank.
  const std::int64_t length = dice.one_in(12) ? 1111 : 2 + dice.below(20);
  const std::int64_t groups = 1 + dice.below(3);
  const std::int64_t heads = groups * (1 + dice.below(2));
  const Tensors inputs{leaf(sharded, {rows, length, heads, 4}, dice.seed()),
                       leaf(sharded, {rows, length, groups, 4}, dice.seed()),
                       leaf(sharded, {rows, length, groups, 4}, dice.seed())};
  AttentionOptions options;
  if (dice.one_in(3)) options.window(1 + dice.below(length));
  if (dice.one_in(3)) options.soft_cap(2);
  for (std::int64_t row = dice.one_in(2) ? 0 : rows; row < rows; ++row) {
    const std::int64_t first = 1 + dice.below(length - 1);
    options.lengths().insert(options.lengths().end(), {first, length - first});
  }
  const int kind = dice.below(4);
  const auto attend = [&](const Tensors& in) {
    if (kind < 2) return causal_attention(in[0], in[1], in[2], options);
    return at::scaled_dot_product_attention(
               in[0].transpose(1, 2), in[1].transpose(1, 2), in[2].transpose(1, 2), {}, 0,
               /*is_causal=*/kind == 2, std::nullopt, /*enable_gqa=*/true)
        .transpose(1, 2);
  };
  const std::int64_t dimension = dice.one_in(4) ? 2 * dice.below(2) : 1;
  const auto gathered = sharded.stats().operators_without_rule;
  const at::Tensor actual = attend(c10::fmap(
      inputs, [&](const at::Tensor& each) { return sharded.cut_tokens(each, dimension); }));
  if (dimension == 1) {
    EXPECT_EQ(sharded.stats().operators_without_rule, gathered);
  }
  const at::Tensor expected = attend(inputs);
  EXPECT_TRUE(is_close(whole(actual), expected, 1e-10));
  const Tensors ours = torch::autograd::grad({actual.sin().sum()}, inputs);
  const Tensors theirs = torch::autograd::grad({expected.sin().sum()}, inputs);
  for (int i = 0; i < 3; ++i) EXPECT_TRUE(is_close(ours[i], theirs[i], 1e-10)) << i;
}

TEST(CutAttention, EqualsTheWholeOne) {
  for (const int ranks : {2, 3, 4}) {
    in_context(ranks, [&](const ShardedModel& sharded) {
      for (int run = 0; run < runs_or(30); ++run) {
        SCOPED_TRACE(run);
        compare(sharded, (10 * run) + ranks);
      }
    });
  }
}

// The result is linear in the values, so their gradient tells what forward's masks were.
TEST(CutAttention, BackwardUsesTheDropoutMasksOfForward) {
  in_context(2, [](const ShardedModel& sharded) {
    for (const std::int64_t heads : {1, 2}) {
      const at::Tensor keys = sharded.cut_tokens(leaf(sharded, {2, 9, heads, 4}, 1), 1);
      const at::Tensor values = leaf(sharded, keys.sizes(), 2);
      const auto total = [&](double rate) {
        return causal_attention(keys, keys, sharded.cut_tokens(values, 1),
                                AttentionOptions().dropout(rate))
            .sum();
      };
      const at::Tensor dropped = total(0.4);
      EXPECT_FALSE(is_close(dropped, total(0), 1e-3));
      EXPECT_TRUE(
          is_close((torch::autograd::grad({dropped}, {values})[0] * values).sum(), dropped, 1e-10));
    }
  });
}

TEST(CutDropout, PartsDrawApartAndWholeTensorsAlike) {
  in_context(2, [](const ShardedModel& sharded) {
    const at::Tensor ones = at::ones({2, 200}, sharded.world().device());
    const at::Tensor cut = whole(at::dropout(sharded.cut_tokens(ones, 0), 0.5, /*train=*/true));
    EXPECT_FALSE(cut[0].equal(cut[1]));
    EXPECT_NEAR(cut.mean().item<double>(), 1, 0.25);
    const Tensors all = sharded.world().all_gather(at::dropout(ones, 0.5, /*train=*/true));
    EXPECT_TRUE(all[0].equal(all[1]));
  });
}

TEST(CutTensors, AnOperatorWithNoRuleIsReportedWithItsBytes) {
  const std::vector<Outcome> outcomes = launch_world({2}, [](const World& world) {
    const TestModel model = make_mlp();
    const ShardedModel sharded =
        fully_shard(*model.module, world, ShardOptions().mesh(Mesh(world, {{"context"}})));
    const at::Tensor values = leaf(sharded, {4, 4}, 1);
    const at::Tensor cut = sharded.cut_tokens(values, 0);
    for (int i = 0; i < 2; ++i) EXPECT_TRUE(is_close(cut.trace(), values.trace()));
    EXPECT_THAT(sharded.stats().operators_without_rule,
                ::testing::ElementsAre(::testing::Pair("aten::trace", 256)));
    EXPECT_THAT([&] { (void)cut.data_ptr(); }, throws("lockstep::whole"));
  });
  expect_success(outcomes);
  EXPECT_THAT(outcomes[0].output, ::testing::HasSubstr("aten::trace has no rule"));
}

TEST(CutTensors, ARankMayHaveOnlyMaskedScores) {
  in_context(2, [](const ShardedModel& sharded) {
    const at::Tensor scores = leaf(sharded, {2, 6}, 1);
    const at::Tensor mask = at::arange(6, scores.device()).lt(3).to(at::kDouble).log();
    const auto gradient = [&](const at::Tensor& x) {
      const at::Tensor loss =
          (x + mask).softmax(1).square().sum() +
          at::cross_entropy_loss(x + mask, at::ones({2}, x.options().dtype(at::kLong)));
      return torch::autograd::grad({loss}, {scores})[0];
    };
    EXPECT_TRUE(is_close(gradient(sharded.cut_tokens(scores, 1)), gradient(scores), 1e-12));
  });
}

TEST(CutTensors, LossesOfHalfPrecisionDoNotOverflow) {
  in_context(2, [](const ShardedModel& sharded) {
    const at::Tensor logits = leaf(sharded, {2000, 4}, 1).mul(100).to(at::kHalf);
    const at::Tensor targets = logits.argmin(1);
    const at::Tensor expected = at::cross_entropy_loss(logits.to(at::kFloat), targets);
    for (const std::int64_t dimension : {0, 1}) {
      const at::Tensor cut = sharded.cut_tokens(logits, dimension);
      EXPECT_TRUE(is_close(at::cross_entropy_loss(cut, targets).to(at::kFloat), expected, 0.5));
      const Autocast autocast(logits.device());
      EXPECT_TRUE(is_close(at::cross_entropy_loss(cut, targets, {}, at::Reduction::Sum) / 2000,
                           expected, 0.01));
    }
  });
}

TEST(CutTensors, TheirMemoryGoesWithTheirLastView) {
  in_context(2, [](const ShardedModel& sharded) {
    at::Tensor cut = sharded.cut_tokens(leaf(sharded, {4, 4}, 1), 0).sin();
    const auto memory = internal::CutTensor::of(cut)->part.storage().getWeakStorageImpl();
    Tensors views{cut.t(), cut.diagonal()};
    views[1].mul_(2);
    cut.reset();
    EXPECT_FALSE(memory.expired());
    views.clear();
    EXPECT_TRUE(memory.expired());
  });
}

}  // namespace
}  // namespace lockstep::testing
