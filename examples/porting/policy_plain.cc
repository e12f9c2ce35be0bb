// Trains an actor-critic agent, with a target network that is a moving average of it.

#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/adamw.h>
#include <torch/utils.h>

#include <cstdint>
#include <iostream>

#include "lockstep/examples/porting/policy_model.h"

int main() {
  const torch::Device device = torch::kCPU;
  torch::manual_seed(0);

  policy::Agent agent;
  policy::Agent target;
  policy::follow(target, agent, 1.0);
  agent->to(device);
  target->to(device);
  torch::optim::AdamW optimizer(agent->parameters(), torch::optim::AdamWOptions(1e-2));

  // The budget is in steps, so the number of episodes depends on how each of them goes.
  int episodes = 0;
  for (std::int64_t steps = 0; steps < 2000; ++episodes) {
    const policy::Episode episode = policy::play(agent, device);
    steps += episode.length();
    optimizer.zero_grad();
    const torch::Tensor loss = policy::mean_loss(agent, target, episode);
    loss.backward();
    torch::nn::utils::clip_grad_norm_(agent->parameters(), 0.5);
    optimizer.step();
    policy::follow(target, agent, 0.1);
  }
  std::cout << "played " << episodes << " episodes\n";

  return policy::check_learned(agent, target, device);
}
