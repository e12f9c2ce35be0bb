// Trains an image classifier from a DataLoader, and saves it.

#include <torch/data/dataloader.h>
#include <torch/data/datasets/map.h>
#include <torch/data/transforms/stack.h>
#include <torch/optim/sgd.h>
#include <torch/utils.h>

#include <iostream>
#include <string>

#include "lockstep/examples/porting/classifier_model.h"
#include "lockstep/lockstep.h"

int main(int argc, char** argv) {
  auto world = lockstep::init();
  const torch::Device device = world.device();
  torch::manual_seed(0);

  // Two ranks get 256 and 255 pictures, which make 8 and 7 whole batches.
  const auto dataset = classifier::Stripes(511).map(torch::data::transforms::Stack<>());
  const lockstep::DistributedSampler sampler(dataset.size().value(), world);
  const auto loader = torch::data::make_data_loader(
      dataset, sampler, torch::data::DataLoaderOptions(32).drop_last(true));

  classifier::Net model;
  const auto units = lockstep::ShardOptions().units<classifier::BlockImpl>();
  auto sharded = lockstep::fully_shard(*model, world, units);
  const auto options = torch::optim::SGDOptions(0.05).momentum(0.9);
  auto optimizer = lockstep::Optimizer::wrap<torch::optim::SGD>(sharded, options);

  for (int epoch = 0; epoch < 10; ++epoch) {
    int batches = 0;
    lockstep::Join join(world);
    for (const auto& batch : *loader) {
      optimizer.zero_grad();
      const torch::Tensor logits = model(batch.data.to(device));
      torch::cross_entropy_loss(logits, batch.target.to(device)).backward();
      optimizer.step();
      ++batches;
    }
    join.finish();
    std::cout << "epoch " << epoch << " had " << batches << " batches\n";
  }

  const std::string path = classifier::output_path(argc, argv);
  lockstep::save_archive(*model, sharded, path);
  return classifier::check_saved_model(path);
}
