// Usage: train_with_lockstep FOLDER
//
// One rank. It trains the GPT-2 of FOLDER/config.json once for each case in FOLDER/plan.json. Rank
// 0 writes, for torch.load, the weights and batches to FOLDER/inputs, and each case's losses and
// final weights to FOLDER/CASE.lockstep.

#include <torch/csrc/jit/serialization/pickle.h>
#include <torch/optim/sgd.h>
#include <torch/utils.h>

#include <cstdint>
#include <exception>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <memory>
#include <string>
#include <vector>

#include "lockstep/examples/transformer/model/gpt2.h"
#include "lockstep/lockstep.h"
#include "lockstep/tools/transformer/model_config.h"
#include "nlohmann/json.hpp"

namespace {

using nlohmann::json;
using transformer::Gpt2;
using transformer::Gpt2Config;
using Weights = c10::Dict<std::string, at::Tensor>;

constexpr std::uint64_t kSeed = 7;

void save(const std::filesystem::path& path, const at::Tensor& tensor, const Weights& weights) {
  const std::vector<char> bytes =
      torch::jit::pickle_save(c10::ivalue::Tuple::create(tensor, weights));
  std::ofstream file(path, std::ios::binary);
  TORCH_CHECK(file.write(bytes.data(), std::ssize(bytes)).flush(), "cannot write ", path);
}

// Built plainly, so that FSDP2 starts from weights that Lockstep has not touched.
Weights initial_weights(const Gpt2Config& config) {
  torch::manual_seed(kSeed);
  Weights weights;
  for (const auto& item : Gpt2(config)->named_parameters()) {
    weights.insert(item.key(), item.value().detach());
  }
  return weights;
}

c10::ScalarType dtype_named(const json& name) {
  return name == "bfloat16" ? at::kBFloat16 : at::kFloat;
}

std::unique_ptr<lockstep::Optimizer> make_optimizer(const lockstep::ShardedModel& sharded,
                                                    const json& setting) {
  const json& options = setting.at("options");
  const double lr = options.at("lr");
  const double weight_decay = options.at("weight_decay");
  if (setting.at("optimizer") == "AdamW") {
    const double eps = options.at("eps");
    return std::make_unique<lockstep::AdamW>(
        sharded, torch::optim::AdamWOptions(lr).weight_decay(weight_decay).eps(eps));
  }
  const double momentum = options.at("momentum");
  return std::make_unique<lockstep::Optimizer>(lockstep::Optimizer::wrap<torch::optim::SGD>(
      sharded, torch::optim::SGDOptions(lr).weight_decay(weight_decay).momentum(momentum)));
}

// `batches` is [step, rank, sample, token].
void train(const lockstep::World& world, const Gpt2Config& config, const json& setting,
           const at::Tensor& batches, const std::filesystem::path& output) {
  torch::manual_seed(kSeed);
  Gpt2 model = lockstep::deferred_init([&] { return Gpt2(config); });
  const auto policy = lockstep::MixedPrecisionPolicy()
                          .param_dtype(dtype_named(setting.at("param_dtype")))
                          .reduce_dtype(dtype_named(setting.at("reduce_dtype")));
  const lockstep::ShardedModel sharded = lockstep::fully_shard(
      *model, world,
      lockstep::ShardOptions().units<transformer::Gpt2BlockImpl>().mixed_precision(policy));
  const auto optimizer = make_optimizer(sharded, setting);

  std::vector<at::Tensor> losses;
  for (const at::Tensor& batch : batches.unbind()) {
    const at::Tensor tokens = batch[world.rank()];
    const at::Tensor logits = model(tokens.slice(1, 0, -1)).to(at::kFloat);
    const at::Tensor loss =
        torch::cross_entropy_loss(logits.flatten(0, 1), tokens.slice(1, 1).flatten());
    loss.backward();
    optimizer->step();
    losses.push_back(loss.detach());
  }

  const at::Tensor losses_by_rank = torch::stack(world.all_gather(torch::stack(losses)));
  Weights weights;
  for (const auto& item : model->named_parameters()) {
    weights.insert(item.key(), sharded.full_parameter(item.value()));
  }
  if (world.rank() == 0) save(output, losses_by_rank, weights);
  world.barrier();
}

}  // namespace

int main(int argc, char** argv) try {
  TORCH_CHECK(argc == 2, "usage: train_with_lockstep FOLDER");
  const std::filesystem::path folder = argv[1];
  const auto config =
      std::get<Gpt2Config>(transformer::find_model_config(folder / "config.json").architecture);
  const json plan = json::parse(std::ifstream(folder / "plan.json"));
  const lockstep::World world = lockstep::init(lockstep::InitOptions().device_type(c10::kCPU));

  const Weights weights = initial_weights(config);
  const std::int64_t steps = plan.at("steps");
  const std::int64_t batch_size = plan.at("batch_size");
  // Most of the vocabulary never occurs, which gives the model something to learn.
  const at::Tensor batches = torch::randint(
      config.vocab_size / 4, {steps, world.size(), batch_size, config.n_positions + 1}, at::kLong);
  if (world.rank() == 0) save(folder / "inputs", batches, weights);

  for (const auto& item : plan.at("cases").items()) {
    train(world, config, item.value(), batches, folder / (item.key() + ".lockstep"));
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
