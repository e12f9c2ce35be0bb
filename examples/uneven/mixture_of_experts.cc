// Each expert is a unit, and a rank calls only those that its own samples are routed to. No rank
// runs an expert on dummy input.
//
//   lockstep run --nproc=3 -- bazel-bin/examples/uneven/mixture_of_experts

#include <torch/nn/module.h>
#include <torch/nn/modules/linear.h>

#include <cstdint>
#include <cstdlib>
#include <iostream>
#include <string>
#include <vector>

#include "lockstep/lockstep.h"

namespace {

constexpr std::int64_t kWidth = 4;
constexpr std::int64_t kExperts = 6;

struct ExpertImpl : torch::nn::Module {
  torch::Tensor forward(const torch::Tensor& x) { return down(torch::gelu(up(x))); }

  torch::nn::Linear up = register_module("up", torch::nn::Linear(kWidth, 32));
  torch::nn::Linear down = register_module("down", torch::nn::Linear(32, kWidth));
};
TORCH_MODULE(Expert);

struct Mixture : torch::nn::Module {
  Mixture() {
    for (int i = 0; i < kExperts; ++i) {
      experts.push_back(register_module("expert" + std::to_string(i), Expert()));
    }
  }

  torch::Tensor forward(const torch::Tensor& x) {
    const auto [gate, choice] = router(x).softmax(1).max(1);
    torch::Tensor y = torch::zeros_like(x);
    for (std::int64_t i = 0; i < kExperts; ++i) {
      const torch::Tensor rows = choice.eq(i).nonzero().flatten();
      if (rows.numel() > 0) y = y.index_add(0, rows, experts[i](x.index_select(0, rows)));
    }
    return y * gate.unsqueeze(1);
  }

  torch::nn::Linear router = register_module("router", torch::nn::Linear(kWidth, kExperts));
  std::vector<Expert> experts;
};

// The task is the absolute value.
torch::Tensor squared_error(Mixture& model, const torch::Tensor& x) {
  return (model.forward(x) - x.abs()).square().sum();
}

}  // namespace

int main() {
  const lockstep::World world = lockstep::init();
  torch::manual_seed(world.rank());
  Mixture model;
  const auto sharded =
      lockstep::fully_shard(model, world, lockstep::ShardOptions().units<ExpertImpl>());
  lockstep::AdamW optimizer(sharded, torch::optim::AdamWOptions(1e-2));

  const torch::Tensor held_out = torch::randn({256, kWidth}, world.device());
  const auto before = squared_error(model, held_out).item<double>();
  lockstep::Join join(world);
  for (int step = 0; step < 150 + (25 * world.rank()); ++step) {
    // Four samples reach at most four of the six experts.
    const torch::Tensor x = torch::randn({4, kWidth}, world.device());
    sharded.backward(squared_error(model, x), /*weight=*/4);
    optimizer.step();
  }
  join.finish();

  const auto after = squared_error(model, held_out).item<double>();
  std::cout << "the error fell from " << before << " to " << after << '\n';
  return after < before / 3 ? EXIT_SUCCESS : EXIT_FAILURE;
}
