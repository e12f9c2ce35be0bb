// Shards a small network and trains it on ranks that have unequal amounts of data.
//
//   tools/bazel build //tools/cli:lockstep //examples/minimal
//   bazel-bin/tools/cli/lockstep run --nproc=2 -- bazel-bin/examples/minimal/minimal

#include <torch/data/example.h>
#include <torch/nn/module.h>
#include <torch/nn/modules/linear.h>

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <iostream>
#include <vector>

#include "lockstep/lockstep.h"

namespace {

constexpr std::int64_t kFeatures = 8;
constexpr std::int64_t kBatchSize = 32;

struct BlockImpl : torch::nn::Module {
  torch::Tensor forward(const torch::Tensor& x) { return x + down(torch::gelu(up(x))); }

  torch::nn::Linear up = register_module("up", torch::nn::Linear(kFeatures, 64));
  torch::nn::Linear down = register_module("down", torch::nn::Linear(64, kFeatures));
};
TORCH_MODULE(Block);

struct NetImpl : torch::nn::Module {
  torch::Tensor forward(const torch::Tensor& x) { return head(second(first(x))); }

  Block first = register_module("first", Block());
  Block second = register_module("second", Block());
  torch::nn::Linear head = register_module("head", torch::nn::Linear(kFeatures, kFeatures));
};
TORCH_MODULE(Net);

// The task is to tell which feature is the largest.
torch::data::Example<> random_batch(torch::Device device) {
  const torch::Tensor features = torch::randn({kBatchSize, kFeatures}, device);
  return {features, features.argmax(1)};
}

// Rank 0 has 100 batches, rank 1 has 200, and so on.
std::vector<torch::data::Example<>> load_batches(const lockstep::World& world) {
  torch::manual_seed(world.rank());
  std::vector<torch::data::Example<>> batches(100 * (std::size_t{1} + world.rank()));
  for (auto& batch : batches) batch = random_batch(world.device());
  return batches;
}

torch::Tensor cross_entropy_sum(const torch::Tensor& logits, const torch::Tensor& target) {
  return torch::cross_entropy_loss(logits, target, /*weight=*/{}, at::Reduction::Sum);
}

// Returns 0 if the loss on new data is less than half that of guessing, where training began.
int check_loss_fell(Net& model, const lockstep::World& world) {
  const torch::NoGradGuard no_grad;
  const auto batch = random_batch(world.device());
  const auto loss = torch::cross_entropy_loss(model(batch.data), batch.target).item<double>();
  const double guessing = std::log(kFeatures);
  std::cout << "the loss is " << loss << "; guessing gives " << guessing << '\n';
  return loss < guessing / 2 ? EXIT_SUCCESS : EXIT_FAILURE;
}

}  // namespace

int main() {
  // README begin
  auto world = lockstep::init();  // under a launcher, or alone
  Net model;                      // any torch::nn::Module
  auto sharded = lockstep::fully_shard(*model, world, lockstep::ShardOptions().units<BlockImpl>());
  lockstep::AdamW optimizer(sharded, torch::optim::AdamWOptions(3e-3));

  lockstep::Join join(world);
  for (const auto& batch : load_batches(world)) {  // any number on any rank, zero included
    optimizer.zero_grad();
    auto loss = cross_entropy_sum(model->forward(batch.data), batch.target);
    sharded.backward(loss, /*weight=*/batch.target.numel());  // or plain loss.backward()
    optimizer.step();
  }
  join.finish();  // serves the ranks that still have data
  // README end

  return check_loss_fell(model, world);
}
