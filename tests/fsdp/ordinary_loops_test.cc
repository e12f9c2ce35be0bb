// What training loops do besides forward, backward and step.

#include <torch/csrc/jit/codegen/fuser/interface.h>
#include <torch/csrc/jit/tensorexpr/kernel.h>
#include <torch/script.h>
#include <torch/torch.h>

#include <atomic>
#include <thread>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "lockstep/collectives/network/socket.h"
#include "lockstep/lockstep.h"
#include "lockstep/tests/support/ranks.h"
#include "lockstep/tests/support/scenario.h"

namespace lockstep::testing {
namespace {

TestModel small_mlp() { return make_mlp(3, 16); }

void follow(const TestModel& average, const TestModel& online) {
  const torch::NoGradGuard no_grad;
  at::_foreach_lerp_(average.parameters(), online.parameters(), 0.25);
}

TEST(Averages, ShardedOrPlainFollowTheOnlineModelInsideAJoin) {
  on_ranks(3, [](const World& world) {
    const Twins online = make_twins(world, small_mlp);
    const Twins target = make_twins(world, small_mlp);
    const TestModel local = make_twins(world, small_mlp).plain;
    Optimizer optimizer = make_optimizer(OptimizerKind::kMomentum, online.sharded);
    Join join(world);
    for (std::uint64_t step = 0; step < (world.rank() == 0 ? 1U : 4U); ++step) {
      online.model.loss({step}).backward();
      optimizer.step();
      follow(target.model, online.model);
      follow(local, online.model);
    }
    join.finish();

    const auto reference = make_reference_optimizer(OptimizerKind::kMomentum, online.plain);
    for (std::uint64_t step = 0; step < 4; ++step) {
      reference->zero_grad();
      online.plain.loss({step}).backward();
      reference->step();
      follow(target.plain, online.plain);
    }
    expect_same_weights(target.model, target.plain);
    if (world.rank() > 0) expect_same_weights(local, target.plain);
  });
}

TEST(Averages, AreOfMasterValuesUnderMixedPrecision) {
  on_ranks(2, [](const World& world) {
    const auto in_bf16 = [](ShardOptions& options) {
      options.mixed_precision(MixedPrecisionPolicy().param_dtype(at::kBFloat16));
    };
    const Twins online = make_twins(world, small_mlp, in_bf16);
    const Twins target = make_twins(world, small_mlp, in_bf16);
    for (const TestModel* each : {&target.model, &target.plain}) {
      for (const at::Tensor& parameter : each->parameters()) parameter.detach().mul_(1.001);
    }
    follow(target.model, online.model);
    follow(target.plain, online.plain);
    for (const std::string& name : target.plain.parameter_names()) {
      EXPECT_TRUE(is_close(target.sharded.full_parameter(target.model.parameter(name)),
                           target.plain.parameter(name), 1e-15));
    }
  });
}

TEST(RequiresGrad, CanBeToggledEitherWay) {
  on_ranks(2, [](const World& world) {
    for (const OptimizerKind kind : {OptimizerKind::kSgd, OptimizerKind::kAdamW}) {
      const auto [plain, model, sharded] =
          make_twins(world, [] { return make_branching(/*frozen_tower=*/true); });
      Optimizer optimizer = make_optimizer(kind, sharded);
      const auto reference = make_reference_optimizer(kind, plain);
      for (std::uint64_t step = 0; step < 5; ++step) {
        for (const TestModel* each : {&plain, &model}) {
          each->parameter("tower.weight").set_requires_grad(step >= 2);
          each->parameter("first.bias").set_requires_grad(step % 2 == 0);
          each->zero_grad();
          each->loss({step, 3, path::kTower}).backward();
        }
        reference->step();
        optimizer.step();
      }
      expect_same_weights(model, plain);
    }
  });
}

TEST(Snapshots, ServeActorThreadsWhileTheLearnerTrains) {
  on_ranks(2, [](const World& world) {
    const Trained learner =
        expect_parity(world, {.model = make_convolutional, .epochs = {make_epoch({2, 1})}});
    Optimizer optimizer = make_optimizer(OptimizerKind::kSgd, learner.sharded);
    std::jthread actor;
    // Only one rank has actors.
    if (world.rank() == 1) {
      const TestModel snapshot = make_convolutional();
      snapshot.move_to(world.device());
      EXPECT_THAT([&] { learner.sharded.snapshot_into(*small_mlp().module); },
                  throws("'first.weight'"));
      learner.sharded.snapshot_into(*snapshot.module);
      EXPECT_TRUE(is_close(snapshot.buffers()[0], learner.model.buffers()[0]));
      actor = std::jthread([snapshot, expected = learner.model.loss({}).detach()] {
        for (int i = 0; i < 20; ++i) EXPECT_TRUE(is_close(snapshot.loss({}), expected, 1e-12));
      });
    }
    for (std::uint64_t step = 0; step < 3; ++step) {
      learner.model.loss({step}).backward();
      optimizer.step();
    }
  });
}

torch::jit::Module scripted_net() {
  torch::manual_seed(1);
  torch::jit::Module net("Net");
  for (const char* name : {"first", "second"}) {
    torch::jit::Module layer(std::string("Layer_") + name);
    layer.register_parameter("weight", torch::randn({6, 6}, at::kDouble).requires_grad_(), false);
    layer.register_buffer("shift", torch::randn({6}, at::kDouble));
    layer.define(
        "def forward(self, x):\n  return torch.tanh(torch.mm(x, self.weight) + self.shift)\n");
    net.register_module(name, layer);
  }
  net.define(
      "def forward(self, x):\n  return "
      "self.second.forward(self.first.forward(x)).square().sum()\n");
  return net;
}

TEST(TorchScript, IsNotFusedOnceItHasWarmedUp) {
  on_ranks(2, [](const World& world) {
    // As on a GPU, where fusion is the default.
    torch::jit::overrideCanFuseOnCPU(true);
    torch::jit::tensorexpr::getTEMustUseLLVMOnCPU() = false;
    torch::jit::Module net("Net");
    net.register_parameter("weight", at::full({4}, 2.0), /*is_buffer=*/false);
    net.define("def forward(self, x):\n  return (x * self.weight + x).relu()\n");
    const ShardedModel sharded = fully_shard(net, world);
    const at::NoGradGuard no_grad;
    for (int call = 0; call < 5; ++call) {
      EXPECT_TRUE(
          is_close(net.forward({at::ones({4}, world.device())}).toTensor(), at::full({4}, 3.0)));
    }
  });
}

TEST(TorchScript, TrainsInAHostProgramWithItsOwnRanksAndStore) {
  expect_success(launch_ranks({2}, [](int rank) {
    c10d::TCPStoreOptions store_options;
    store_options.port = std::stoi(std::getenv("MASTER_PORT"));
    store_options.isServer = rank == 0;
    if (rank == 0)
      store_options.masterListenFd = dup(internal::Listener("127.0.0.1", store_options.port).fd());
    const auto store = c10::make_intrusive<c10d::TCPStore>("127.0.0.1", store_options);
    for (const char* name : {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"}) unsetenv(name);
    const InitOptions options =
        test_options().device_type(c10::kCPU).transport(TransportKind::kGloo);
    EXPECT_THAT([&] { init(2, 2, store, options); }, throws("outside a world of size 2"));
    init(rank, 2, store, options).barrier();  // The store can serve a second world.
    const World world = init(rank, 2, store, options);

    torch::jit::Module plain = scripted_net();
    torch::jit::Module net = scripted_net();
    EXPECT_THAT(
        [&] { (void)fully_shard(net, world, ShardOptions().units<torch::nn::LinearImpl>()); },
        throws("units_named"));
    const ShardedModel sharded = fully_shard(net, world, ShardOptions().units_named("*"));
    AdamW optimizer(sharded, torch::optim::AdamWOptions(0.01));
    std::vector<at::Tensor> expected;
    for (const at::Tensor& parameter : plain.parameters()) expected.push_back(parameter);
    torch::optim::AdamW reference(expected, torch::optim::AdamWOptions(0.01));
    for (std::uint64_t step = 0; step < 5; ++step) {
      const at::Tensor x = random_values({4, 6}, step);
      sharded.backward(net.forward({x.chunk(2)[rank]}).toTensor(), 2);
      optimizer.step();
      reference.zero_grad();
      (plain.forward({x}).toTensor() / 4).backward();
      reference.step();
    }
    for (std::size_t i = 0; i < expected.size(); ++i) {
      EXPECT_TRUE(is_close(sharded.parameters()[i], expected[i], 1e-9));
    }
  }));
}

TEST(Broadcast, GivesEveryRankTheRootsParametersAndOptimizerState) {
  on_ranks(3, [](const World& world) {
    const auto trained_by = [&](int rank) {
      torch::manual_seed(rank);
      const TestModel model = make_convolutional();
      model.move_to(world.device());
      auto optimizer = make_reference_optimizer(OptimizerKind::kAdam, model);
      optimizer->param_groups()[1].options().set_lr(0.01 * (rank + 1));
      // Rank 0's optimizer has no state yet.
      for (int step = 0; step < rank; ++step) {
        model.loss({}).backward();
        optimizer->step();
      }
      return std::pair(model, std::move(optimizer));
    };
    const auto mine = trained_by(world.rank());
    const auto roots = trained_by(2);
    broadcast_parameters(*mine.first.module, world, 2);
    broadcast_optimizer_state(*mine.second, world, 2);
    for (const auto* each : {&mine, &roots}) {
      each->second->zero_grad();
      each->first.loss({5}).backward();
      each->second->step();
    }
    expect_same_weights(mine.first, roots.first, 1e-12);
    EXPECT_TRUE(is_close(mine.first.buffers()[0], roots.first.buffers()[0], 1e-12));

    const Twins twins = make_twins(world, small_mlp);
    AdamW sharded(twins.sharded, torch::optim::AdamWOptions(1.0 + world.rank()));
    broadcast_parameters(*twins.model.module, world, 1);
    broadcast_optimizer_state(sharded, world, 1);
    EXPECT_EQ(sharded.next_lr(), 2);
  });
}

}  // namespace
}  // namespace lockstep::testing
