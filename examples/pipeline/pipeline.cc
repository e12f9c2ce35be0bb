// Pipelines a small convolutional network, on images whose size changes with each micro-batch.
//
//   tools/bazel build //tools/cli:lockstep //examples/pipeline
//   bazel-bin/tools/cli/lockstep run --nproc=2 -- bazel-bin/examples/pipeline/pipeline

#include <torch/nn/module.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/linear.h>
#include <torch/utils.h>

#include <cstdint>
#include <cstdlib>
#include <iostream>
#include <vector>

#include "lockstep/lockstep.h"

namespace {

using Tensors = lockstep::PipelinePlan::Tensors;

constexpr std::int64_t kImages = 16;

struct NetImpl : torch::nn::Module {
  torch::nn::Conv2d first = register_module("first", torch::nn::Conv2d(3, 16, 3));
  torch::nn::Conv2d second = register_module("second", torch::nn::Conv2d(16, 16, 3));
  torch::nn::Conv2d third = register_module("third", torch::nn::Conv2d(16, 16, 3));
  torch::nn::Linear head = register_module("head", torch::nn::Linear(16, 3));
};
TORCH_MODULE(Net);

lockstep::PipelinePlan layers_of(const std::shared_ptr<NetImpl>& net) {
  return lockstep::PipelinePlan()
      .layer({"first"}, [net](const torch::Tensor& x) { return net->first(x).relu(); })
      .layer({"second"}, [net](const torch::Tensor& x) { return net->second(x).relu(); })
      .layer({"third"}, [net](const torch::Tensor& x) { return net->third(x).mean({2, 3}); })
      .loss({"head"}, [net](const Tensors& in, const lockstep::MicroBatch& batch) {
        return torch::cross_entropy_loss(net->head(in[0]), batch.target[0], {}, at::Reduction::Sum);
      });
}

// The task is to tell which colour is the brightest.
std::vector<lockstep::MicroBatch> random_micro_batches(int count, torch::Device device) {
  std::vector<lockstep::MicroBatch> batches;
  for (int i = 0; i < count; ++i) {
    const torch::Tensor colours = torch::randn({kImages, 3}, device);
    const torch::Tensor noise = torch::randn({kImages, 3, 8 + i, 8 + i}, device);
    batches.push_back({{colours.view({kImages, 3, 1, 1}) + noise}, {colours.argmax(1)}, kImages});
  }
  return batches;
}

}  // namespace

int main() {
  auto world = lockstep::init();
  torch::manual_seed(0);  // All stages draw the same data.
  Net net;
  const lockstep::Mesh mesh(world, {{"pipeline"}});
  auto sharded = lockstep::fully_shard(
      *net, world, lockstep::ShardOptions().mesh(mesh).pipeline(layers_of(net.ptr())));
  lockstep::AdamW optimizer(sharded, torch::optim::AdamWOptions(3e-3));
  const lockstep::Pipeline pipeline(sharded);

  for (int step = 0; step < 60; ++step) {
    pipeline.step(random_micro_batches(1 + (step % 4), world.device()));
    optimizer.step();
  }

  const auto loss =
      pipeline.evaluate(random_micro_batches(4, world.device())).item<double>() / (4 * kImages);
  std::cout << "the loss is " << loss << "; guessing gives 1.1\n";
  return loss < 0.55 ? EXIT_SUCCESS : EXIT_FAILURE;
}
