// Over shared memory, reduces read gradients where autograd left them.

#include <ATen/ops/embedding.h>
#include <torch/nn/module.h>

#include <thread>

#include "lockstep/tests/support/ranks.h"
#include "lockstep/tests/support/scenario.h"

namespace lockstep::testing {
namespace {

WorldSetup on_shared_memory() {
  return {.options = test_options().transport(TransportKind::kSharedMemory)};
}

struct Table : torch::nn::Module {
  at::Tensor weight = register_parameter("weight", random_values({40, 6}, 1));
};

TEST(LentGradients, ATiedTablesRowsAndDenseGradientAddUpWithoutABuffer) {
  const auto body = [](const World& world) {
    const auto loss = [](const Table& table, int rank, bool tied) {
      // The first and last rows, neighbours, and rows that come twice.
      const at::Tensor rows = at::tensor({0, 39, 7, 8, 7, 20 + rank}).to(at::kLong);
      const at::Tensor hidden =
          at::embedding(table.weight, rows).sin() + at::embedding(table.weight, rows.flip(0)).cos();
      return (tied ? hidden.mm(table.weight.t()) : hidden).square().sum();
    };
    for (const bool tied : {false, true}) {
      const Table plain;
      Table table;
      const ShardedModel sharded = fully_shard(table, world);
      for (int rank = 0; rank < 3; ++rank) loss(plain, rank, tied).div(3).backward();
      const at::Tensor mine = loss(table, world.rank(), tied);
      // Pinned, so that gradients could not have its buffer.
      const auto whole = sharded.unshard();
      const std::int64_t before = sharded.stats().buffer_bytes;
      mine.backward();
      EXPECT_EQ(sharded.stats().buffer_bytes, before);
      EXPECT_TRUE(is_close(sharded.full_gradient(table.weight), plain.weight.grad(), 1e-9));
    }
  };
  expect_success(launch_world({3}, body, on_shared_memory()));
}

TEST(LentGradients, OthersMayChangeAGradientThatTheyShare) {
  on_ranks(2, [](const World& world) {
    Table table;
    const ShardedModel sharded = fully_shard(table, world);
    const at::Tensor expected = random_values({40, 6}, 2);
    for (int i = 0; i < 50; ++i) {
      // Addition gives both operands the caller's own tensor.
      const at::Tensor given = expected.clone();
      const at::Tensor other = random_values({40, 6}, 3).requires_grad_().sin();
      other.register_hook([](const at::Tensor& gradient) { gradient.neg_(); });
      (table.weight + other).backward(given);
      given.fill_(1e9);
      EXPECT_TRUE(is_close(sharded.full_gradient(table.weight), expected));
      table.zero_grad();
    }
  });
}

TEST(LentGradients, TheCheckerCatchesOneThatIsFreedTooEarly) {
  WorldSetup setup = on_shared_memory();
  setup.dropped_edge = internal::Edge::kReduced;
  const auto body = [](const World& world) {
    const Twins twins = make_twins(world, [] { return make_mlp(4); });
    twins.model.loss({}).backward();
    // A reduce's task holds the gradients too, so they are freed only once it has run.
    std::this_thread::sleep_for(std::chrono::seconds(1));
    world.barrier();
  };
  EXPECT_THAT(
      launch_world({2}, body, setup)[0].output,
      ::testing::ContainsRegex("'free' on the compute stream[^\n]* after 'reduce'[^\n]*reads"));
}

}  // namespace
}  // namespace lockstep::testing
