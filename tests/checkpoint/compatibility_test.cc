// Every release must open the checkpoints in stored/. They are never rewritten. For a new format
// version, add one: run this test with LOCKSTEP_STORE_CHECKPOINT set to its path.

#include <torch/nn/module.h>
#include <torch/optim/sgd.h>
#include <torch/utils.h>

#include <cstdlib>

#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>
#include "lockstep/lockstep.h"
#include "lockstep/tests/support/ranks.h"

namespace lockstep::testing {
namespace {

struct Net : torch::nn::Module {
  at::Tensor loss() const { return (matrix.square() * scale).sum(); }

  at::Tensor matrix =
      register_parameter("matrix", torch::arange(1, 71, at::kDouble).view({7, 10}) / 16);
  at::Tensor scale = register_parameter("scale", torch::full({}, 0.5, at::kDouble));
  at::Tensor count = register_buffer("count", torch::zeros({}, at::kLong));
};

const torch::optim::AdamWOptions kAdamW(0.01);
const auto kSgd = torch::optim::SGDOptions(0.001).momentum(0.5);

struct Job {
  explicit Job(const World& world) : world(world) {
    checkpointer.add("first", first_sharded);
    checkpointer.add("second", second_sharded);
    checkpointer.add("adamw", adamw);
    checkpointer.add("sgd", sgd);
    checkpointer.add("scaler", scaler);
    checkpointer.add("sampler", sampler, [] { return 3; });
    checkpointer.add("uneven", uneven, [] { return 1; });
    checkpointer.add_shared(
        "shared", [] { return "shared"; }, [this](const auto& bytes) { shared = bytes; });
    checkpointer.add_per_rank(
        "own", [this] { return std::to_string(this->world.rank()); },
        [this](const auto& all) { by_rank = all; });
    checkpointer.add_file("config.json", "{}\n");
  }

  void step() {
    scaler.scale(first.loss() + second.loss()).backward();
    scaler.step(adamw);
    scaler.step(sgd);
    scaler.update();
  }

  World world;
  Net first;
  Net second;
  ShardedModel first_sharded = fully_shard(first, world);
  ShardedModel second_sharded = fully_shard(second, world);
  AdamW adamw{first_sharded, kAdamW};
  Optimizer sgd = Optimizer::wrap<torch::optim::SGD>(second_sharded, kSgd);
  GradScaler scaler{world, GradScalerOptions().init_scale(4).growth_interval(2)};
  DistributedSampler sampler{50, world, SamplerOptions().shuffle(false)};
  DistributedSampler uneven{40, world, SamplerOptions().shuffle(false)};  // Since version 2.
  std::string shared;
  std::vector<std::string> by_rank;
  Checkpointer checkpointer{world};
};

void store(const World& world, const char* path) {
  Job job(world);
  for (int i = 0; i < 3; ++i) job.step();
  job.first.count.fill_(10 + world.rank());
  job.sampler.next(2);
  job.uneven.next(1 + (2 * world.rank()));
  torch::manual_seed(world.rank());
  job.checkpointer.save(path);
}

void expect_resumes(const World& world, int version) {
  Job job(world);
  job.checkpointer.load("tests/checkpoint/stored/version-" + std::to_string(version),
                        version < 2 ? LoadOptions().skip({"uneven"}) : LoadOptions());
  const at::Tensor drawn = torch::rand({3});
  job.step();

  Net first;
  Net second;
  torch::optim::AdamW adamw(first.parameters(), kAdamW);
  torch::optim::SGD sgd(second.parameters(), kSgd);
  for (int i = 0; i < 4; ++i) {
    adamw.zero_grad();
    sgd.zero_grad();
    (first.loss() + second.loss()).backward();
    adamw.step();
    sgd.step();
  }
  EXPECT_TRUE(is_close(job.first.matrix, first.matrix, 1e-12));
  EXPECT_TRUE(is_close(job.second.scale, second.scale, 1e-12));
  EXPECT_EQ(job.first.count.item<int>(), world.rank() == 1 ? 11 : 10);
  EXPECT_EQ(job.adamw.step_count(), 4);
  EXPECT_EQ(job.scaler.get_scale().item<double>(), 16);
  EXPECT_EQ(job.sampler.next(1)->front(), 12 + world.rank());
  if (version >= 2) EXPECT_EQ(job.uneven.next(1)->front(), 2 + (2 * world.rank()));
  EXPECT_EQ(job.shared, "shared");
  EXPECT_THAT(job.by_rank, ::testing::ElementsAre("0", "1"));
  torch::manual_seed(world.rank());
  EXPECT_EQ(drawn.equal(torch::rand({3})), world.rank() < 2);
}

TEST(Compatibility, StoredCheckpointsResume) {
  if (const char* path = std::getenv("LOCKSTEP_STORE_CHECKPOINT")) {
    expect_success(launch_world({.ranks = 2}, [&](const World& world) { store(world, path); }));
  }
  for (const int version : {1, 2, 3}) {
    on_ranks(3, [=](const World& world) { expect_resumes(world, version); });
  }
}

// Version 3 added these: an adapter in PEFT's files, and no frozen weights.
TEST(Compatibility, AStoredAdapterResumes) {
  const auto run = [](const World& world, const char* store_at) {
    torch::nn::Sequential net(torch::nn::Linear(torch::nn::LinearOptions(10, 7).bias(false)));
    const at::Tensor weight = net->parameters().front();
    weight.set_data(Net().matrix.detach());
    const ShardedModel sharded =
        fully_shard(*net, world, ShardOptions().lora(LoraOptions(1, {"0"}).alpha(2)));
    Checkpointer checkpointer(world);
    checkpointer.add("model", sharded);
    const at::Tensor a = torch::arange(10, at::kDouble).view({10, 1});
    const at::Tensor b = torch::arange(7, at::kDouble).view({1, 7}) - 2;
    if (store_at != nullptr) {
      sharded.parameters()[1].detach().copy_(a);
      sharded.parameters()[2].detach().copy_(b);
      checkpointer.save(store_at, SaveOptions().frozen_weights(false));
      return;
    }
    checkpointer.load("tests/checkpoint/stored/version-3-lora");
    EXPECT_TRUE(
        is_close(net->forward(torch::eye(10, weight.options())), Net().matrix.t() + (2 * a.mm(b))));
  };
  if (const char* path = std::getenv("LOCKSTEP_STORE_CHECKPOINT")) {
    expect_success(launch_world({.ranks = 2}, [&](const World& world) {
      run(world, (std::string(path) + "-lora").c_str());
    }));
  }
  on_ranks(3, [&](const World& world) { run(world, nullptr); });
}

}  // namespace
}  // namespace lockstep::testing
