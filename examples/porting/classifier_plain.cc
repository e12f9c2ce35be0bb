// Trains an image classifier from a DataLoader, and saves it.

#include <torch/data/dataloader.h>
#include <torch/data/datasets/map.h>
#include <torch/data/samplers/random.h>
#include <torch/data/transforms/stack.h>
#include <torch/optim/sgd.h>
#include <torch/serialize.h>
#include <torch/utils.h>

#include <iostream>
#include <string>

#include "lockstep/examples/porting/classifier_model.h"

int main(int argc, char** argv) {
  const torch::Device device = torch::kCPU;
  torch::manual_seed(0);

  // Two ranks get 256 and 255 pictures, which make 8 and 7 whole batches.
  const auto dataset = classifier::Stripes(511).map(torch::data::transforms::Stack<>());
  const torch::data::samplers::RandomSampler sampler(dataset.size().value());
  const auto loader = torch::data::make_data_loader(
      dataset, sampler, torch::data::DataLoaderOptions(32).drop_last(true));

  classifier::Net model;
  model->to(device);
  const auto options = torch::optim::SGDOptions(0.05).momentum(0.9);
  torch::optim::SGD optimizer(model->parameters(), options);

  for (int epoch = 0; epoch < 10; ++epoch) {
    int batches = 0;
    for (const auto& batch : *loader) {
      optimizer.zero_grad();
      const torch::Tensor logits = model(batch.data.to(device));
      torch::cross_entropy_loss(logits, batch.target.to(device)).backward();
      optimizer.step();
      ++batches;
    }
    std::cout << "epoch " << epoch << " had " << batches << " batches\n";
  }

  const std::string path = classifier::output_path(argc, argv);
  torch::save(model, path);
  return classifier::check_saved_model(path);
}
