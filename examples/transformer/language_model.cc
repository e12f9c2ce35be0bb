#include "lockstep/examples/transformer/language_model.h"

#include <utility>

#include "lockstep/examples/transformer/gpt2.h"
#include "lockstep/fsdp/deferred_init.h"
#include "lockstep/fsdp/recompute.h"

namespace transformer {
namespace {

// Below 1, a small model's text has fewer stray characters.
constexpr double kTemperature = 0.8;

lockstep::ShardOptions shard_options(const ModelOptions& options, c10::ScalarType dtype,
                                     const lockstep::World& world) {
  lockstep::ShardOptions sharding;
  sharding.strategy(options.strategy);
  if (options.replicas > 1) {
    sharding.mesh(lockstep::Mesh(world, {{"replicate", options.replicas}, {"shard", -1}}));
  }
  if (dtype != at::kFloat) {
    sharding.mixed_precision(
        lockstep::MixedPrecisionPolicy().param_dtype(dtype).reduce_dtype(at::kFloat));
  }
  return sharding;
}

}  // namespace

LanguageModel LanguageModel::build(const Gpt2Config& config, const ModelOptions& options,
                                   c10::ScalarType dtype, const lockstep::World& world) {
  const auto model = lockstep::deferred_init([&] {
    auto gpt2 = std::make_shared<Gpt2Impl>(config);
    if (options.lora_rank > 0) gpt2->add_lora(options.lora_rank);
    return gpt2;
  });
  if (options.recompute) {
    model->transformer->call_block = [](Gpt2Block block, const at::Tensor& x) {
      return lockstep::recompute(std::move(block), x);
    };
  }
  return {model, [model](const at::Tensor& tokens) { return model->forward(tokens); }, world,
          shard_options(options, dtype, world).units<Gpt2BlockImpl>()};
}

LanguageModel::LanguageModel(std::shared_ptr<torch::nn::Module> module, Forward forward,
                             const lockstep::World& world, const lockstep::ShardOptions& options)
    : module_(std::move(module)),
      forward_(std::move(forward)),
      sharded_(lockstep::fully_shard(*module_, world, options)) {}

std::int64_t LanguageModel::parameter_count() const {
  std::int64_t count = 0;
  for (const at::Tensor& parameter : sharded_.parameters()) count += parameter.numel();
  return count;
}

at::Tensor LanguageModel::training_loss(const Batch& batch) {
  module_->train();
  return loss(batch);
}

at::Tensor LanguageModel::evaluation_loss(const Batch& batch) {
  const torch::NoGradGuard no_grad;
  module_->eval();
  return loss(batch);
}

Sample LanguageModel::generate(const Sample& prompt, std::int64_t count, std::int64_t context) {
  const torch::NoGradGuard no_grad;
  module_->eval();
  at::Tensor tokens = to_device(prompt);
  for (std::int64_t i = 0; i < count; ++i) {
    const at::Tensor logits =
        forward_(tokens.slice(0, -context).unsqueeze(0))[0][-1].to(at::kFloat);
    tokens = torch::cat({tokens, (logits / kTemperature).softmax(0).multinomial(1)});
  }
  tokens = tokens.cpu();
  const auto* first = tokens.const_data_ptr<std::int64_t>();
  return {first, first + tokens.numel()};
}

// The logits are the largest activation, and backward does not need them, so they die here.
at::Tensor LanguageModel::loss(const Batch& batch) {
  const at::Tensor logits = forward_(to_device(batch.inputs).view({batch.rows, -1})).to(at::kFloat);
  return torch::cross_entropy_loss(logits.flatten(0, 1), to_device(batch.targets), /*weight=*/{},
                                   at::Reduction::Sum, kNoTarget);
}

at::Tensor LanguageModel::to_device(at::IntArrayRef tokens) const {
  return at::tensor(tokens, at::kLong)
      .to(sharded_.world().device(), at::kLong, /*non_blocking=*/true);
}

}  // namespace transformer
