#include "lockstep/examples/transformer/language_model.h"

#include <utility>

#include "lockstep/examples/transformer/gpt2.h"

namespace transformer {
namespace {

// Below 1, a small model's text has fewer stray characters.
constexpr double kTemperature = 0.8;

}  // namespace

LanguageModel LanguageModel::build(const Gpt2Config& config, const lockstep::World& world) {
  const auto model = std::make_shared<Gpt2Impl>(config);
  return {model, [model](const at::Tensor& tokens) { return model->forward(tokens); }, world,
          lockstep::ShardOptions().units<Gpt2BlockImpl>()};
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
    const at::Tensor logits = forward_(tokens.slice(0, -context).unsqueeze(0))[0][-1];
    tokens = torch::cat({tokens, (logits / kTemperature).softmax(0).multinomial(1)});
  }
  tokens = tokens.cpu();
  const auto* first = tokens.const_data_ptr<std::int64_t>();
  return {first, first + tokens.numel()};
}

// The logits are the largest activation, and backward does not need them, so they die here.
at::Tensor LanguageModel::loss(const Batch& batch) {
  const at::Tensor logits = forward_(to_device(batch.inputs).view({batch.rows, -1}));
  return torch::cross_entropy_loss(logits.flatten(0, 1), to_device(batch.targets), /*weight=*/{},
                                   at::Reduction::Sum, kNoTarget);
}

at::Tensor LanguageModel::to_device(at::IntArrayRef tokens) const {
  return at::tensor(tokens, at::kLong)
      .to(sharded_.world().device(), at::kLong, /*non_blocking=*/true);
}

}  // namespace transformer
