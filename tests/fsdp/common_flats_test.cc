// On one host, CPU ranks read each other's shards of large flats in place.

#include <torch/nn/module.h>

#include "lockstep/tests/support/ranks.h"
#include "lockstep/tests/support/scenario.h"

namespace lockstep::testing {
namespace {

// Each layer has just over 1 MiB.
TestModel make_wide() { return make_mlp(3, 368); }

void on_shared_memory(int ranks, const RankBody& body) {
  expect_success(launch_world({ranks}, body,
                              {.options = test_options().transport(TransportKind::kSharedMemory)}));
}

struct Table : torch::nn::Module {
  at::Tensor weight = register_parameter("weight", random_values({1200, 512}, 1));
};

TEST(CommonFlats, TrainLikeThePlainModelWhileRanksJoin) {
  on_shared_memory(3, [](const World& world) {
    for (const Strategy strategy : {Strategy::kZero3, Strategy::kZero2, Strategy::kZero1}) {
      for (const OptimizerKind optimizer : {OptimizerKind::kSgd, OptimizerKind::kLambPerTensor}) {
        expect_parity(world, {.model = make_wide,
                              .epochs = {make_epoch({5, 1, 3})},
                              .optimizer = optimizer,
                              .clip = 0.5,
                              .configure = [&](ShardOptions& all) { all.strategy(strategy); }});
      }
    }
  });
}

TEST(CommonFlats, NeedNoBufferAndShowEachWriteAtOnce) {
  on_shared_memory(3, [](const World& world) {
    for (const at::ScalarType dtype : {at::kDouble, at::kBFloat16}) {
      Table table;
      const at::Tensor expected = table.weight.detach().clone();
      const ShardedModel sharded = fully_shard(
          table, world, ShardOptions().mixed_precision(MixedPrecisionPolicy().param_dtype(dtype)));
      const at::NoGradGuard no_grad;
      for (int i = 0; i < 10; ++i) {
        table.weight.mul_(-2);
        expected.mul_(-2);
        // Otherwise the write finds it resident.
        if (i % 2 == world.rank() % 2) sharded.reshard();
        EXPECT_TRUE(is_close(table.weight.clone(), expected.to(dtype)));
      }
      EXPECT_EQ(sharded.stats().buffer_bytes, 0);
    }
  });
}

TEST(CommonFlats, PointersLeadToACopyThatOtherRanksDoNotRead) {
  on_shared_memory(2, [](const World& world) {
    Table table;
    const double first = table.weight[0][0].item<double>();
    const ShardedModel sharded = fully_shard(table, world);
    const UnshardScope whole = sharded.unshard();
    auto* values = table.weight.data_ptr<double>();
    if (world.rank() == 1) values[0] = 7;
    world.barrier();
    EXPECT_EQ(values[0], world.rank() == 1 ? 7 : first);
    world.barrier();
    values[0] = first;
  });
}

}  // namespace
}  // namespace lockstep::testing
