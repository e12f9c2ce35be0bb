// Trains an actor-critic agent, with a target network that is a moving average of it.

#include <torch/optim/adamw.h>
#include <torch/utils.h>

#include <cstdint>
#include <iostream>

#include "lockstep/examples/porting/policy_model.h"
#include "lockstep/lockstep.h"

int main() {
  auto world = lockstep::init();
  const torch::Device device = world.device();
  torch::manual_seed(world.rank());  // so that each rank plays its own episodes

  policy::Agent agent;
  policy::Agent target;
  policy::follow(target, agent, 1.0);
  auto sharded = lockstep::fully_shard(*agent, world);
  // The target is sharded too, so that it goes on following on a rank that has joined.
  const auto sharded_target = lockstep::fully_shard(*target, world);
  lockstep::AdamW optimizer(sharded, torch::optim::AdamWOptions(1e-2));

  // The budget is in steps, so the number of episodes depends on how each of them goes.
  int episodes = 0;
  lockstep::Join join(world);
  for (std::int64_t steps = 0; steps < 2000; ++episodes) {
    const policy::Episode episode = policy::play(agent, device);
    steps += episode.length();
    optimizer.zero_grad();
    const torch::Tensor loss = policy::mean_loss(agent, target, episode);
    sharded.backward(loss * episode.length(), /*weight=*/episode.length());
    sharded.clip_grad_norm_(0.5);
    optimizer.step();
    sharded_target.lerp_(sharded, 0.1);
  }
  join.finish();
  std::cout << "played " << episodes << " episodes\n";

  return policy::check_learned(agent, target, device);
}
