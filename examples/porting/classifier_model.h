// A convolutional network, pictures of stripes for it to sort, and a check of the saved result.

#pragma once

#include <torch/data/datasets/base.h>
#include <torch/data/example.h>
#include <torch/nn/module.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/linear.h>
#include <torch/serialize.h>

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <iostream>
#include <numbers>
#include <optional>
#include <string>

namespace classifier {

constexpr std::int64_t kSide = 8;
constexpr std::int64_t kClasses = 4;
constexpr std::int64_t kChannels = 8;

struct BlockImpl : torch::nn::Module {
  explicit BlockImpl(std::int64_t inputs)
      : conv(register_module("conv", torch::nn::Conv2d(inputs, kChannels, 3))) {}

  torch::Tensor forward(const torch::Tensor& x) { return norm(conv(x)).relu(); }

  torch::nn::Conv2d conv;
  torch::nn::BatchNorm2d norm = register_module("norm", torch::nn::BatchNorm2d(kChannels));
};
TORCH_MODULE(Block);

struct NetImpl : torch::nn::Module {
  torch::Tensor forward(const torch::Tensor& x) { return head(second(first(x)).mean({2, 3})); }

  Block first = register_module("first", Block(1));
  Block second = register_module("second", Block(kChannels));
  torch::nn::Linear head = register_module("head", torch::nn::Linear(kChannels, kClasses));
};
TORCH_MODULE(Net);

// Noisy stripes, whose class is their direction: 0, 45, 90 or 135 degrees.
struct Stripes : torch::data::datasets::Dataset<Stripes> {
  explicit Stripes(std::int64_t count) : labels(torch::randint(kClasses, {count}, torch::kLong)) {
    const torch::Tensor angle = labels.view({count, 1, 1, 1}) * (std::numbers::pi / kClasses);
    const torch::Tensor x = torch::arange(kSide);
    const torch::Tensor distance = x * angle.cos() + x.unsqueeze(1) * angle.sin();
    const torch::Tensor phase = 2 * std::numbers::pi * torch::rand_like(angle);
    images = torch::sin(1.5 * distance + phase) + 0.5 * torch::randn_like(distance);
  }

  torch::data::Example<> get(std::size_t index) override { return {images[index], labels[index]}; }
  std::optional<std::size_t> size() const override { return labels.size(0); }

  torch::Tensor labels;
  torch::Tensor images;
};

// The first argument, or else a temporary file that is named after the program.
inline std::string output_path(int argc, char** argv) {
  namespace fs = std::filesystem;
  if (argc > 1) return argv[1];
  return (fs::temp_directory_path() / fs::path(argv[0]).filename()).string() + ".pt";
}

// Returns 0 if the saved model sorts nine in ten new pictures correctly. Guessing gets one in four.
inline int check_saved_model(const std::string& path) {
  const torch::NoGradGuard no_grad;
  Net model;
  torch::load(model, path, torch::Device(torch::kCPU));
  model->eval();
  const Stripes test(500);
  const torch::Tensor correct = model(test.images).argmax(1) == test.labels;
  const auto accuracy = correct.mean(torch::kDouble).item<double>();
  std::cout << "the accuracy of " << path << " is " << accuracy << '\n';
  return accuracy > 0.9 ? EXIT_SUCCESS : EXIT_FAILURE;
}

}  // namespace classifier
