// A TorchScript model, data to fine-tune it on, and a check of the saved result.

#pragma once

#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/serialization/import.h>
#include <torch/data/example.h>
#include <torch/types.h>
#include <torch/utils.h>

#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <iostream>
#include <sstream>
#include <string>
#include <vector>

namespace script {

constexpr std::int64_t kFeatures = 4;
constexpr int kParts = 5;

inline torch::jit::Module linear(std::int64_t inputs, std::int64_t outputs) {
  torch::jit::Module layer("Linear");
  const torch::Tensor weight = torch::randn({outputs, inputs}) / std::sqrt(inputs);
  layer.register_parameter("weight", weight.requires_grad_(), /*is_buffer=*/false);
  layer.register_parameter("bias", torch::zeros(outputs).requires_grad_(), /*is_buffer=*/false);
  layer.define(R"(
    def forward(self, x):
        return torch.linear(x, self.weight, self.bias)
  )");
  return layer;
}

// Stands in for a file that was exported from Python.
inline std::stringstream exported_model() {
  torch::jit::Module net("Net");
  net.register_module("layer1", linear(kFeatures, 32));
  net.register_module("layer2", linear(32, 1));
  net.define(R"(
    def forward(self, x):
        return self.layer2.forward(torch.relu(self.layer1.forward(x))).squeeze(1)
  )");
  std::stringstream file;
  net.save(file);
  return file;
}

inline std::vector<torch::Tensor> parameters(const torch::jit::Module& model) {
  std::vector<torch::Tensor> list;
  for (const torch::Tensor& parameter : model.parameters()) list.push_back(parameter);
  return list;
}

// The task is to find the largest feature.
inline torch::data::Example<> random_batch(std::int64_t size, torch::Device device) {
  const torch::Tensor features = torch::randn({size, kFeatures}, device);
  return {features, features.amax(1)};
}

// The data comes in kParts parts, of 50 batches, 100 batches, and so on.
inline std::vector<torch::data::Example<>> load_part(int part, torch::Device device) {
  torch::manual_seed(part);
  std::vector<torch::data::Example<>> batches(50 * (part + 1));
  for (auto& batch : batches) batch = random_batch(32, device);
  return batches;
}

inline torch::Tensor mean_loss(torch::jit::Module& model, const torch::data::Example<>& batch) {
  return torch::mse_loss(model.forward({batch.data}).toTensor(), batch.target);
}

// The first argument, or else a temporary file that is named after the program.
inline std::string output_path(int argc, char** argv) {
  namespace fs = std::filesystem;
  if (argc > 1) return argv[1];
  return (fs::temp_directory_path() / fs::path(argv[0]).filename()).string() + ".pt";
}

// Returns 0 if the saved model's loss on new data is less than a tenth of the best constant's.
inline int check_saved_model(const std::string& path) {
  const torch::NoGradGuard no_grad;
  torch::jit::Module model = torch::jit::load(path, torch::kCPU);
  torch::manual_seed(kParts);
  const auto batch = random_batch(1000, torch::kCPU);
  const auto loss = mean_loss(model, batch).item<double>();
  const auto constant = batch.target.var().item<double>();
  std::cout << "the loss of " << path << " is " << loss << "; a constant gives " << constant
            << '\n';
  return loss < constant / 10 ? EXIT_SUCCESS : EXIT_FAILURE;
}

}  // namespace script
