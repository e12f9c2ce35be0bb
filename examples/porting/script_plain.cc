// Loads a TorchScript model, fine-tunes it, and saves it again.

#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/serialization/import.h>
#include <torch/optim/adam.h>
#include <torch/utils.h>

#include <iostream>
#include <sstream>
#include <string>

#include "lockstep/examples/porting/script_model.h"

int main(int argc, char** argv) {
  const torch::Device device = torch::kCPU;
  torch::manual_seed(0);

  std::stringstream file = script::exported_model();
  torch::jit::Module model = torch::jit::load(file, device);
  const torch::optim::AdamOptions options(1e-2);
  torch::optim::Adam optimizer(script::parameters(model), options);

  int batches = 0;
  for (int part = 0; part < script::kParts; ++part) {
    for (const auto& batch : script::load_part(part, device)) {
      optimizer.zero_grad();
      script::mean_loss(model, batch).backward();
      optimizer.step();
      ++batches;
    }
  }
  std::cout << "trained on " << batches << " batches\n";

  const std::string path = script::output_path(argc, argv);
  model.save(path);
  return script::check_saved_model(path);
}
