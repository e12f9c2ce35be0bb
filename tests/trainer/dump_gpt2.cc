// Usage: dump_gpt2 MODEL SEED OUTPUT
//
// Writes, for torch.load, the weights with which the trainer starts under that --model and --seed,
// some tokens, and the model's logits for them in double precision.

#include <torch/csrc/jit/serialization/pickle.h>
#include <torch/utils.h>

#include <exception>
#include <fstream>
#include <iostream>
#include <string>
#include <vector>

#include "lockstep/examples/transformer/model/gpt2.h"
#include "lockstep/tools/transformer/model_config.h"

int main(int argc, char** argv) try {
  TORCH_CHECK(argc == 4, "usage: dump_gpt2 MODEL SEED OUTPUT");
  const torch::NoGradGuard no_grad;
  const auto config =
      std::get<transformer::Gpt2Config>(transformer::find_model_config(argv[1]).architecture);
  torch::manual_seed(std::stoull(argv[2]));
  transformer::Gpt2 model(config);
  model->eval();

  c10::Dict<std::string, at::Tensor> initial;
  c10::Dict<std::string, at::Tensor> perturbed;
  for (const auto& item : model->named_parameters()) {
    initial.insert(item.key(), item.value().clone());
  }
  // Fresh biases and norms are all alike, so mixing them up would not show in the logits.
  model->to(torch::kDouble);
  for (const auto& item : model->named_parameters()) {
    perturbed.insert(item.key(), item.value().add_(torch::randn_like(item.value()), 0.1).detach());
  }
  const at::Tensor tokens = torch::randint(config.vocab_size, {3, config.n_positions}, at::kLong);

  const std::vector<char> bytes = torch::jit::pickle_save(
      c10::ivalue::Tuple::create(initial, perturbed, tokens, model(tokens)));
  return std::ofstream(argv[3], std::ios::binary).write(bytes.data(), std::ssize(bytes)) ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
