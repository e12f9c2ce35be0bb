// An actor-critic agent, a corridor for it to cross, and a check of what it has learned.

#pragma once

#include <torch/nn/module.h>
#include <torch/nn/modules/linear.h>
#include <torch/utils.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <iostream>
#include <vector>

namespace policy {

// The agent starts in cell 0, and is rewarded for reaching the goal. Of the two doors in each cell,
// one leads on and one leads back; which is which alternates.
constexpr std::int64_t kGoal = 5;
constexpr std::size_t kMaxSteps = 30;
constexpr double kDiscount = 0.9;

inline std::int64_t next_cell(std::int64_t cell, std::int64_t door) {
  return door == cell % 2 ? cell + 1 : std::max<std::int64_t>(cell - 1, 0);
}

struct AgentImpl : torch::nn::Module {
  torch::Tensor features(const torch::Tensor& cells) {
    return body(torch::one_hot(cells, kGoal + 1).to(torch::kFloat)).tanh();
  }
  torch::Tensor log_policy(const torch::Tensor& cells) {
    return actor(features(cells)).log_softmax(-1);
  }
  torch::Tensor value(const torch::Tensor& cells) { return critic(features(cells)).squeeze(-1); }

  torch::nn::Linear body = register_module("body", torch::nn::Linear(kGoal + 1, 32));
  torch::nn::Linear actor = register_module("actor", torch::nn::Linear(32, 2));
  torch::nn::Linear critic = register_module("critic", torch::nn::Linear(32, 1));
};
TORCH_MODULE(Agent);

// Each tensor has one element per step.
struct Episode {
  std::int64_t length() const { return doors.size(0); }

  torch::Tensor cells;
  torch::Tensor doors;
  torch::Tensor next_cells;
};

inline Episode play(Agent& agent, torch::Device device) {
  const torch::NoGradGuard no_grad;
  std::vector<std::int64_t> cells = {0};
  std::vector<std::int64_t> doors;
  while (cells.back() != kGoal && doors.size() < kMaxSteps) {
    const torch::Tensor odds = agent->log_policy(torch::tensor({cells.back()}, device)).exp();
    doors.push_back(odds.multinomial(1).item<std::int64_t>());
    cells.push_back(next_cell(cells.back(), doors.back()));
  }
  const torch::Tensor path = torch::tensor(cells, device);
  return {path.slice(0, 0, -1), torch::tensor(doors, device), path.slice(0, 1)};
}

// The actor's and the critic's losses, per step. The target network says what comes after a step.
inline torch::Tensor mean_loss(Agent& agent, Agent& target, const Episode& episode) {
  const torch::Tensor future = kDiscount * target->value(episode.next_cells).detach();
  const torch::Tensor returns = torch::where(episode.next_cells == kGoal, 1.0, future);
  const torch::Tensor advantage = returns - agent->value(episode.cells);
  const torch::Tensor actor_loss =
      torch::nll_loss(agent->log_policy(episode.cells), episode.doors, {}, at::Reduction::None);
  return (actor_loss * advantage.detach() + advantage.square()).mean();
}

// Moves each of the target's weights this fraction of the way to the agent's.
inline void follow(Agent& target, const Agent& agent, double fraction) {
  const torch::NoGradGuard no_grad;
  const std::vector<torch::Tensor> from = agent->parameters();
  const std::vector<torch::Tensor> to = target->parameters();
  for (std::size_t i = 0; i < to.size(); ++i) to[i].lerp_(from[i], fraction);
}

// Returns 0 if the agent walks straight to the goal four times in five, where guessing does once in
// 32, and the target network knows what each cell is then worth.
inline int check_learned(Agent& agent, Agent& target, torch::Device device) {
  const torch::NoGradGuard no_grad;
  const torch::Tensor cells = torch::arange(kGoal, device);
  const torch::Tensor onward = agent->log_policy(cells).gather(1, cells.unsqueeze(1) % 2);
  const auto straight = onward.sum().exp().item<double>();
  const torch::Tensor worth = torch::pow(kDiscount, kGoal - 1 - cells);
  const auto error = (target->value(cells) - worth).abs().max().item<double>();
  std::cout << "the chance of a straight walk is " << straight << "; values are off by " << error
            << '\n';
  return straight > 0.8 && error < 0.1 ? EXIT_SUCCESS : EXIT_FAILURE;
}

}  // namespace policy
