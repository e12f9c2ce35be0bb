// Loads a TorchScript model, fine-tunes it, and saves it again.

#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/serialization/import.h>
#include <torch/optim/adam.h>
#include <torch/utils.h>

#include <iostream>
#include <sstream>
#include <string>

#include "lockstep/examples/porting/script_model.h"
#include "lockstep/lockstep.h"

int main(int argc, char** argv) {
  auto world = lockstep::init();
  const torch::Device device = world.device();
  torch::manual_seed(0);

  std::stringstream file = script::exported_model();
  torch::jit::Module model = torch::jit::load(file, device);
  auto sharded =
      lockstep::fully_shard(model, world, lockstep::ShardOptions().units_named("layer*"));
  const torch::optim::AdamOptions options(1e-2);
  auto optimizer = lockstep::Optimizer::wrap<torch::optim::Adam>(sharded, options);

  int batches = 0;
  lockstep::Join join(world);
  for (int part = world.rank(); part < script::kParts; part += world.size()) {
    for (const auto& batch : script::load_part(part, device)) {
      optimizer.zero_grad();
      script::mean_loss(model, batch).backward();
      optimizer.step();
      ++batches;
    }
  }
  join.finish();
  std::cout << "trained on " << batches << " batches\n";

  const std::string path = script::output_path(argc, argv);
  if (world.rank() == 0) {
    const auto scope = sharded.unshard();
    model.save(path);
  }
  world.barrier();  // every rank reads the file next
  return script::check_saved_model(path);
}
