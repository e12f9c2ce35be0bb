// Usage: numbered FOLDER [with_launcher]
//
// Trains on 100 numbered samples, each of which adds 1 to a weight of its own, and writes the
// weights to FOLDER/counts. On three ranks, the one whose local rank is $DOOMED is killed between
// two checkpoints, and `with_launcher`, so is whatever started it.

#include <torch/nn/module.h>
#include <torch/optim/sgd.h>
#include <torch/utils.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <exception>
#include <fstream>
#include <iostream>

#include "lockstep/lockstep.h"

int main(int argc, char** argv) try {
  constexpr std::int64_t kSamples = 100;
  const std::filesystem::path folder = argv[1];
  const lockstep::World world =
      lockstep::init(lockstep::InitOptions().timeout(std::chrono::seconds(60)));
  torch::nn::Module model;
  const at::Tensor counts = model.register_parameter("counts", torch::zeros({kSamples}));
  const auto sharded = lockstep::fully_shard(model, world);
  sharded.set_gradient_divide_factor(1);
  auto optimizer =
      lockstep::Optimizer::wrap<torch::optim::SGD>(sharded, torch::optim::SGDOptions(1));
  lockstep::DistributedSampler sampler(kSamples, world);
  std::size_t batches = 0;
  lockstep::Checkpointer checkpointer(world);
  checkpointer.add("model", sharded);
  checkpointer.add("optimizer", optimizer);
  checkpointer.add("data", sampler, [&] { return batches; });
  checkpointer.load_newest(folder);
  const std::int64_t first_step = optimizer.step_count();

  lockstep::Join join(world);
  while (const auto batch = sampler.next(3)) {
    const std::vector<std::int64_t> indices(batch->begin(), batch->end());
    counts.index_select(0, torch::tensor(indices).to(world.device())).sum().neg().backward();
    optimizer.step();
    ++batches;
    const std::int64_t step = optimizer.step_count();
    if (world.size() == 3 && step == 5 && std::getenv("DOOMED") != nullptr &&
        world.local_rank() == std::stoi(std::getenv("DOOMED"))) {
      if (argc > 2) kill(getppid(), SIGKILL);
      raise(SIGKILL);
    }
    if (step % 2 == 0) checkpointer.save(folder / ("step-" + std::to_string(step)));
  }
  join.finish();
  const at::Tensor whole = sharded.full_parameter(counts).cpu();
  if (world.rank() != 0) return 0;
  std::ofstream file(folder / "counts");
  file << world.size() << ' ' << first_step;
  for (std::int64_t i = 0; i < kSamples; ++i) file << ' ' << whole[i].item<float>();
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
