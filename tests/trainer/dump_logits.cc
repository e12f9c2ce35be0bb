// Usage: dump_logits FOLDER OUTPUT
//
// Loads a Hugging Face folder as the trainer does, and writes some tokens and their logits for
// torch.load.

#include <torch/csrc/jit/serialization/pickle.h>
#include <torch/utils.h>

#include <exception>
#include <fstream>
#include <iostream>
#include <vector>

#include "lockstep/examples/transformer/language_model.h"

int main(int argc, char** argv) try {
  TORCH_CHECK(argc == 3, "usage: dump_logits FOLDER OUTPUT");
  const transformer::ModelConfig config = transformer::find_model_config(argv[1]);
  auto model = transformer::LanguageModel(
      config, {.strategy = lockstep::Strategy::kZero3, .fused = true}, at::kFloat, lockstep::init(),
      /*will_be_loaded=*/true);
  model.load_pretrained(config);
  const at::Tensor tokens = torch::randint(config.vocab_size(), {3, config.positions()}, at::kLong);
  const std::vector<char> bytes =
      torch::jit::pickle_save(c10::ivalue::Tuple::create(tokens, model.logits(tokens).cpu()));
  return std::ofstream(argv[2], std::ios::binary).write(bytes.data(), std::ssize(bytes)) ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
