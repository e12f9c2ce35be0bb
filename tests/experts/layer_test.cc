// One Experts layer, against a loop over its experts.

#include <torch/autograd.h>
#include <torch/utils.h>
#include <limits>

#include "lockstep/lockstep.h"
#include "lockstep/tests/support/autocast.h"
#include "lockstep/tests/support/mixture.h"
#include "lockstep/tests/support/operator_count.h"
#include "lockstep/tests/support/ranks.h"

namespace lockstep::testing {
namespace {

struct Inputs {
  Inputs(const World& world, std::uint64_t seed, std::int64_t count, std::int64_t experts = 5,
         at::ScalarType dtype = at::kDouble)
      : tokens(random_values({count, 8}, seed).to(world.device(), dtype).requires_grad_()),
        choices(random_values({count, 3, experts}, seed).argmax(-1).to(world.device())),
        gates(random_values({count, 3}, seed + 1).to(world.device(), dtype).requires_grad_()) {}

  at::Tensor through(Experts layer) const { return layer(tokens, choices, gates); }
  at::Tensor plainly(const Experts& layer) const {
    return mix_plainly(layer, tokens, choices, gates);
  }

  at::Tensor tokens;
  at::Tensor choices;
  at::Tensor gates;
};

Experts seeded(const World& world, at::ScalarType dtype = at::kDouble, std::int64_t experts = 5,
               std::int64_t inner = 16) {
  torch::manual_seed(3);
  Experts layer = make_experts(experts, inner);
  layer->to(world.device(), dtype);
  return layer;
}

ShardedModel spread(const World& world, Experts layer) {
  return fully_shard(*layer, world, ShardOptions().expert_parallel(world.size()));
}

TEST(Experts, EqualALoopInEachDtypeAndSize) {
  on_ranks(1, [](const World& world) {
    for (const auto& [dtype, tolerance] : {std::pair(at::kDouble, 1e-12),
                                           {at::kFloat, 1e-4},
                                           {at::kBFloat16, 0.5},
                                           {at::kHalf, 0.06}}) {
      for (const auto& [count, inner] : {std::pair(0, 16), {1, 16}, {9, 16}, {9, 6}}) {
        SCOPED_TRACE(c10::str(dtype, " ", count, " ", inner));
        const Experts layer = seeded(world, dtype, 5, inner);
        const Experts plain = seeded(world, at::kDouble, 5, inner);
        const Inputs own(world, 1, count, 5, dtype);
        const Inputs theirs(world, 1, count);
        const at::Tensor result = own.through(layer);
        const at::Tensor expected = theirs.plainly(plain);
        result.sin().sum().backward();
        expected.sin().sum().backward();
        const auto is_like = [&](const at::Tensor& a, const at::Tensor& b) {
          return is_close(a.to(at::kDouble), b, tolerance);
        };
        EXPECT_TRUE(is_like(result, expected));
        EXPECT_TRUE(is_like(own.tokens.grad(), theirs.tokens.grad()));
        EXPECT_TRUE(is_like(own.gates.grad(), theirs.gates.grad()));
        for (std::size_t i = 0; i < 3; ++i)
          EXPECT_TRUE(is_like(layer->parameters()[i].grad(), plain->parameters()[i].grad()));
      }
    }
  });
}

TEST(Experts, BadInputIsNamed) {
  on_ranks(1, [](const World& world) {
    Experts layer = seeded(world);
    const Inputs in(world, 1, 4);
    EXPECT_THAT([&] { layer(in.tokens, in.choices - 5, in.gates); },
                throws("choices from 0 to 4, and 12 are not"));
    EXPECT_THAT([&] { layer(in.tokens, in.choices + 5, in.gates); }, throws("and 12 are not"));
    EXPECT_THAT([&] { layer(in.tokens, in.gates, in.gates); }, throws("choices of int64"));
    EXPECT_THAT([&] { layer(in.tokens[0], in.choices, in.gates); },
                throws("not [8], [4, 3] and [4, 3]"));
    EXPECT_THAT([&] { layer(in.tokens.slice(1, 1), in.choices, in.gates); },
                throws("rows of shape [12, 8] for 'up'"));
    EXPECT_THAT([&] { in.through(layer).sum().backward({}, true, /*create_graph=*/true); },
                throws("without create_graph"));
    using Weights = std::vector<ExpertWeight>;
    const at::Tensor two = at::ones({2, 3});
    EXPECT_THAT([&] { ExpertsImpl(Weights{{"a", two}, {"b", at::ones({3})}}, layer->function()); },
                throws("one number of experts"));
    EXPECT_THAT([&] { ExpertsImpl(Weights{{"a", two, {"x", "y"}}}, layer->function()); },
                throws("divides among its 2"));
  });
}

TEST(SpreadExperts, GiveTheGradientsOfWhateverEachRankDoes) {
  on_ranks(3, [](const World& world) {
    const Experts layer = seeded(world);
    const Experts plain = seeded(world);
    const ShardedModel sharded = spread(world, layer);
    // Rank 0 has two graphs and goes through one twice. Rank 1 drops one that is not finite, and
    // asks for an input's gradient alone. Rank 2 has no tokens, and then no grad.
    const auto work = [&](int rank, const std::function<at::Tensor(const Inputs&)>& run) {
      Inputs first(world, 10 + rank, rank == 2 ? 0 : 6);
      const Inputs second(world, 20 + rank, 4);
      if (rank == 1) first.tokens = first.tokens * std::numeric_limits<double>::infinity();
      const at::Tensor a = run(first).square().sum();
      const c10::AutoGradMode mode(rank != 2);
      at::Tensor b = run(second).square().sum();
      if (rank == 2) return b;
      if (rank == 1) return torch::autograd::grad({b}, {second.tokens})[0];
      a.backward({}, /*retain_graph=*/true);
      (a + b).backward();
      return first.tokens.grad();
    };
    const at::Tensor own = work(world.rank(), [&](const Inputs& in) { return in.through(layer); });
    // Now, as any further backward would count this rank.
    const auto gradients = c10::fmap(
        layer->parameters(), [&](const at::Tensor& each) { return sharded.full_gradient(each); });
    for (int rank = 0; rank < 3; ++rank) {
      const at::Tensor expected = work(rank, [&](const Inputs& in) { return in.plainly(plain); });
      if (rank == world.rank()) {
        EXPECT_TRUE(is_close(own, expected, 1e-10));
      }
    }
    for (std::size_t i = 0; i < 3; ++i)
      EXPECT_TRUE(is_close(gradients[i], plain->parameters()[i].grad(), 1e-10));
  });
}

TEST(SpreadExperts, FollowTheRequestersAutocast) {
  on_ranks(2, [](const World& world) {
    const Experts layer = seeded(world, at::kFloat);
    const ShardedModel sharded = spread(world, layer);
    if (world.rank() == 0) {
      const Inputs in(world, 1, 6, 5, at::kFloat);
      const Autocast autocast(world.device());
      const at::Tensor result = in.through(layer);
      EXPECT_EQ(result.scalar_type(), at::kBFloat16);
      EXPECT_TRUE(is_close(result, in.through(seeded(world, at::kFloat))));
      result.sum().backward();
    } else {
      const Inputs in(world, 2, 6, 5, at::kFloat);
      EXPECT_TRUE(is_close(in.through(layer), in.plainly(seeded(world, at::kFloat)), 1e-4));
    }
    EXPECT_EQ(sharded.full_gradient(layer->parameters()[0]).scalar_type(), at::kFloat);
  });
}

TEST(SpreadExperts, TakeAsManyCollectivesAndOperatorsForTenTimesTheExperts) {
  on_ranks(2, [](const World& world) {
    const auto costs = [&](std::int64_t experts) {
      const at::ScalarType dtype = world.device().is_cpu() ? at::kFloat : at::kBFloat16;
      const Experts layer = seeded(world, dtype, experts);
      const ShardedModel sharded = spread(world, layer);
      Inputs in(world, world.rank(), 160, experts, dtype);
      in.choices = at::arange(480, in.choices.options()).remainder(experts).view({160, 3});
      const std::int64_t operators = count_operators([&] { in.through(layer).sum().backward(); });
      EXPECT_EQ(sharded.stats().expert_collectives, 5);
      EXPECT_EQ(sharded.stats().gathers + sharded.stats().reduces, 0);
      EXPECT_EQ(sharded.stats().expert_traffic_bytes, 4 * 480 * 8 * c10::elementSize(dtype));
      return operators;
    };
    const std::int64_t few = costs(16);
    EXPECT_GT(few, 10);
    EXPECT_LE(costs(160), few);  // Its flat has less padding to zero.
  });
}

TEST(SpreadExperts, CanBeReadAndWrittenButNotDifferentiatedElsewhere) {
  on_ranks(4, [](const World& world) {
    Experts layer = seeded(world);
    const Experts plain = seeded(world);
    const ShardedModel sharded = fully_shard(*layer, world, ShardOptions().expert_parallel(2));
    const at::Tensor up = layer->parameters()[0];
    const Inputs in(world, 1, 6);
    const at::Tensor stale = in.through(layer).sum();
    Join join(world);
    if (world.rank() == 1) {
      const torch::NoGradGuard no_grad;
      for (const at::Tensor& each : {up, plain->parameters()[0]}) each.slice(0, 1, 4).mul_(3);
      EXPECT_TRUE(is_close(up.norm(), plain->parameters()[0].norm(), 1e-12));
      EXPECT_TRUE(is_close(in.through(layer), in.plainly(plain), 1e-12));
      EXPECT_THAT([&] { stale.backward(); }, throws("modified by an inplace operation"));
    }
    join.finish();
    EXPECT_THAT([&] { up.norm(); }, throws("only its Experts layer can differentiate it"));
    EXPECT_THAT([&] { (void)sharded.unshard(); }, throws("Read them with full_parameter"));
    EXPECT_THAT([&] { torch::autograd::grad({in.through(layer).sum()}, {up}); },
                throws("Use full_gradient"));
  });
}

TEST(SpreadExperts, ALayoutThatCannotBeIsRefusedByName) {
  on_ranks(2, [](const World& world) {
    const auto expect_refused = [&](torch::nn::Module& module, const ShardOptions& options,
                                    const char* message) {
      EXPECT_THAT([&] { (void)fully_shard(module, world, options); }, throws(message));
    };
    Experts layer = seeded(world);
    const auto two = [] { return ShardOptions().expert_parallel(2); };
    expect_refused(*layer, ShardOptions().expert_parallel(3), "does not divide the 2 ranks");
    expect_refused(*layer, ShardOptions().expert_parallel(0), "at least 1");
    expect_refused(*layer, two().strategy(Strategy::kDdp), "contradicts the strategy DDP");
    expect_refused(*layer, two().ignored_parameters({layer->parameters()[1]}),
                   "are ignored, or tied");
    expect_refused(*seeded(world, at::kDouble, 1), two(), "are too few");
    expect_refused(*make_mlp().module, two(), "needs a model with a lockstep::Experts");
  });
}

void expect_function_refused(const char* message,
                             const std::function<at::Tensor(const at::Tensor&)>& function) {
  expect_all_fail(2, {message}, [&](const World& world) {
    const Experts layer(
        seeded(world)->weights(),
        [&](const at::Tensor& rows, const LocalExperts& /*own*/) { return function(rows); });
    const ShardedModel sharded = spread(world, layer);
    Inputs(world, 1, 6).through(layer);
    world.barrier();
  });
}

TEST(SpreadExperts, AFunctionThatOtherRanksCannotRunIsRefused) {
  expect_function_refused("draws no random numbers",
                          [](const at::Tensor& rows) { return at::dropout(rows, 0.5, true); });
  expect_function_refused("only the layer's own weights", [](const at::Tensor& rows) {
    return rows * rows.new_ones({8}).requires_grad_();
  });
  expect_function_refused("returns a matrix of", [](const at::Tensor& rows) { return rows.sum(); });
}

}  // namespace
}  // namespace lockstep::testing
