// What the manual's snippets take for granted. They are compiled, and never linked.
#pragma once

#include <torch/csrc/jit/api/module.h>
#include <torch/data/dataloader.h>
#include <torch/data/datasets/base.h>
#include <torch/nn/module.h>
#include <torch/optim/sgd.h>

#include <iostream>

#include "lockstep/lockstep.h"

struct BlockImpl : torch::nn::Module {};
struct NetImpl : torch::nn::Module {
  NetImpl();
  explicit NetImpl(int config);
  torch::Tensor forward(const torch::Tensor& x);
};
TORCH_MODULE(Net);
using Gpt = Net;

using Batch = torch::data::Example<>;
struct Dataset : torch::data::datasets::Dataset<Dataset> {
  Batch get(std::size_t index) override;
  std::optional<std::size_t> size() const override;
};

extern lockstep::World world;
extern lockstep::ShardOptions options;
extern lockstep::ShardedModel sharded;
extern lockstep::AdamW optimizer;
extern lockstep::Optimizer::ParamGroups groups;
extern lockstep::DistributedSampler sampler;
extern torch::jit::Module script;
extern Dataset dataset;
extern Net block, model;
extern std::vector<Batch>* loader;
extern torch::Tensor cosines, gain, gate, head, heads, hidden, loss, sines, target, up;
extern int batch_size, batches_this_epoch, config, epochs, weight;

std::vector<Batch> load_batches(const lockstep::World& ranks);
torch::Tensor cross_entropy_sum(const torch::Tensor& logits, const torch::Tensor& target);
void train_step(const Batch& batch);
torch::Tensor embed(const torch::Tensor& x);
torch::Tensor run_block(int index, const torch::Tensor& x);
torch::Tensor logits_of(const torch::Tensor& x);
std::vector<std::vector<lockstep::MicroBatch>> load_steps(const lockstep::Mesh& mesh);
