// Two models and two optimizers in one Join. The loop is an ordinary libtorch GAN's.
//
//   lockstep run --nproc=2 -- bazel-bin/examples/uneven/gan

#include <torch/nn/module.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/adam.h>

#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <iostream>

#include "lockstep/lockstep.h"

namespace {

constexpr std::int64_t kBatchSize = 64;
constexpr double kRealMean = 3;

struct Net : torch::nn::Module {
  torch::Tensor operator()(const torch::Tensor& x) { return out(torch::leaky_relu(in(x), 0.2)); }

  torch::nn::Linear in = register_module("in", torch::nn::Linear(1, 16));
  torch::nn::Linear out = register_module("out", torch::nn::Linear(16, 1));
};

}  // namespace

int main() {
  const lockstep::World world = lockstep::init();
  torch::manual_seed(world.rank());
  const auto noise = [&] { return torch::randn({kBatchSize, 1}, world.device()); };

  Net generator;
  Net critic;
  // Each optimizer keeps its sharded model alive.
  const auto adam = [&](Net& net, double lr) {
    return lockstep::Optimizer::wrap<torch::optim::Adam>(
        lockstep::fully_shard(net, world), torch::optim::AdamOptions(lr).betas({0.5, 0.99}));
  };
  lockstep::Optimizer for_generator = adam(generator, 3e-3);
  lockstep::Optimizer for_critic = adam(critic, 1e-2);

  lockstep::Join join(world);
  for (int step = 0; step < 400 + (100 * world.rank()); ++step) {
    const torch::Tensor fake = generator(noise());

    critic.zero_grad();
    torch::softplus(-critic(noise() + kRealMean)).mean().backward();
    torch::softplus(critic(fake.detach())).mean().backward();
    for_critic.step();

    generator.zero_grad();
    torch::softplus(-critic(fake)).mean().backward();
    for_generator.step();
  }
  join.finish();

  const auto mean = generator(noise()).mean().item<double>();
  std::cout << "the generator's mean is " << mean << "; the data's is " << kRealMean << '\n';
  return std::abs(mean - kRealMean) < 1 ? EXIT_SUCCESS : EXIT_FAILURE;
}
