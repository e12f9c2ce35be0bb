// What each outside project builds: it trains on uneven ranks, and compares with a plain model.

#include <torch/nn/module.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/adamw.h>

#include <iostream>

#include "lockstep/lockstep.h"

namespace {

constexpr int kStepsPerRank = 3;

torch::Tensor loss_on(torch::nn::Linear& model, int rank, int step) {
  const torch::Tensor x = torch::arange(8.0, model->weight.device()).add(rank - step).sin();
  return model(x.view({2, 4})).square().sum();
}

torch::nn::Linear make_model() {
  torch::manual_seed(0);
  return torch::nn::Linear(4, 3);
}

// One process does the work of all ranks.
torch::Tensor reference(int ranks, const torch::optim::AdamWOptions& options) {
  torch::nn::Linear model = make_model();
  torch::optim::AdamW optimizer(model->parameters(), options);
  for (int step = 0; step < kStepsPerRank * ranks; ++step) {
    optimizer.zero_grad();
    const int first = step / kStepsPerRank;
    for (int rank = first; rank < ranks; ++rank) {
      (loss_on(model, rank, step) / (ranks - first)).backward();
    }
    optimizer.step();
  }
  return model->weight;
}

}  // namespace

int main() {
  const torch::optim::AdamWOptions options(0.05);
  auto world = lockstep::init();
  torch::nn::Linear model = make_model();
  auto sharded = lockstep::fully_shard(*model, world);
  lockstep::AdamW optimizer(sharded, options);

  lockstep::Join join(world);
  for (int step = 0; step < kStepsPerRank * (1 + world.rank()); ++step) {
    loss_on(model, world.rank(), step).backward();
    optimizer.step();
  }
  join.finish();

  const torch::Tensor trained = sharded.full_parameter(model->weight).cpu();
  const auto error = (trained - reference(world.size(), options)).abs().max().item<double>();
  std::cout << "the weights differ from plain training's by " << error << '\n';
  return world.size() == 2 && error < 1e-5 ? 0 : 1;
}
