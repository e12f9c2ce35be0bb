// Usage: measure_one WHAT ELEMENTS [FOLDER]
//
// Prints the median seconds of one of: read and write, of that many floats in FOLDER/data; step,
// AdamW on that many parameters in FOLDER; adamw, the same in memory; libtorch, its own AdamW.

#include <torch/nn/module.h>
#include <torch/utils.h>

#include <algorithm>
#include <chrono>
#include <exception>
#include <functional>
#include <iostream>
#include <string>
#include <vector>

#include "lockstep/lockstep.h"

namespace {

using Action = std::function<void()>;

constexpr std::int64_t kTensorElements = 1 << 22;

double median_seconds(int repeats, const Action& prepare, const Action& timed) {
  std::vector<double> times;
  // The first makes state, and is the first to write to new disk space.
  for (int i = 0; i <= repeats; ++i) {
    prepare();
    const auto start = std::chrono::steady_clock::now();
    timed();
    const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
    if (i > 0) times.push_back(time.count());
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

double time_io(bool writes, std::int64_t elements, const std::filesystem::path& file) {
  const at::Tensor buffer = lockstep::pinned_empty({elements}, at::kFloat).uniform_();
  lockstep::AioHandle handle = lockstep::aio_handle();
  return median_seconds(
      1, [] {}, [&] { writes ? handle.write(buffer, file) : handle.read(buffer, file); });
}

struct Weights : torch::nn::Module {
  explicit Weights(std::int64_t elements) {
    for (std::int64_t i = 0; i < elements / kTensorElements; ++i) {
      register_module(std::to_string(i), std::make_shared<torch::nn::Module>())
          ->register_parameter("weight", torch::rand({kTensorElements}));
    }
  }
  void backward() const {
    for (const at::Tensor& weight : parameters()) weight.square().sum().backward();
  }
};

double time_step(std::int64_t elements, const lockstep::OffloadPolicy& offload, int repeats) {
  const lockstep::World world = lockstep::init(lockstep::InitOptions().device_type(c10::kCPU));
  Weights weights(elements);
  const auto sharded = lockstep::fully_shard(
      weights, world, lockstep::ShardOptions().units_named("*").offload(offload));
  lockstep::AdamW optimizer(sharded, torch::optim::AdamWOptions());
  const auto prepare = [&] {
    weights.backward();
    sharded.sync_gradients();
  };
  return median_seconds(repeats, prepare, [&] { optimizer.step(); });
}

double time_libtorch(std::int64_t elements) {
  const Weights weights(elements);
  weights.backward();
  torch::optim::AdamW optimizer(weights.parameters());
  return median_seconds(5, [] {}, [&] { optimizer.step(); });
}

double measure(const std::string& what, std::int64_t elements,
               const std::filesystem::path& folder) {
  if (what == "read" || what == "write") return time_io(what == "write", elements, folder / "data");
  if (what == "step") return time_step(elements, lockstep::NVMeOffloadPolicy(folder), 1);
  if (what == "adamw") return time_step(elements, {}, 5);
  TORCH_CHECK(what == "libtorch", "cannot measure '", what, "'");
  return time_libtorch(elements);
}

}  // namespace

int main(int argc, char** argv) try {
  TORCH_CHECK(argc == 3 || argc == 4, "usage: measure_one WHAT ELEMENTS [FOLDER]");
  std::cout << measure(argv[1], std::stoll(argv[2]), argc == 4 ? argv[3] : "") << '\n';
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
