#include "lockstep/examples/transformer/language_model.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>
#include <torch/nn/module.h>
#include <torch/utils.h>
#include <algorithm>
#include <utility>

#include "absl/strings/str_join.h"
#include "lockstep/examples/transformer/layout.h"
#include "lockstep/examples/transformer/model/stored_names.h"
#include "lockstep/fsdp/checkpoint/weights.h"
#include "lockstep/tools/transformer/fail.h"

namespace transformer {
namespace {

// Below 1, a small model's text has fewer stray characters.
constexpr double kTemperature = 0.8;

lockstep::ShardOptions shard_options(const Network& network, const ModelConfig& config,
                                     const ModelOptions& options, c10::ScalarType dtype,
                                     const lockstep::World& world) {
  lockstep::ShardOptions sharding = layout_for(config, options, world);
  sharding.units(Network::is_block).offload(options.offload).lora(options.lora);
  if (options.team.stages > 1)
    sharding.pipeline(lockstep::PipelinePlan(network.layers).schedule(options.team.schedule));
  // Frozen weights may be narrower than float.
  if (dtype != at::kFloat || options.lora) {
    auto policy = lockstep::MixedPrecisionPolicy().param_dtype(dtype);
    // A router's rounding would change its choices.
    if (options.precision == Precision::kFp8)
      policy.fp8(lockstep::Fp8Options().filter([](const std::string& path) {
        return Network::is_in_block(path) && !path.ends_with(".gate");
      }));
    sharding.mixed_precision(policy);
  }
  return sharding;
}

bool is_adapter(const std::string& name) {
  return name.ends_with(".lora_a") || name.ends_with(".lora_b");
}

std::string first_few(const std::vector<std::string>& names) {
  constexpr std::size_t kShown = 8;
  if (names.size() <= kShown) return names.empty() ? "none" : absl::StrJoin(names, ", ");
  return absl::StrCat(absl::StrJoin(names.begin(), names.begin() + kShown, ", "), " and ",
                      names.size() - kShown, " more");
}

}  // namespace

LanguageModel::LanguageModel(const ModelConfig& config, const ModelOptions& options,
                             c10::ScalarType dtype, const lockstep::World& world,
                             bool will_be_loaded, const FrozenDtypes& frozen)
    : network_(Network::build(config, options, will_be_loaded, frozen)),
      is_cut_(options.team.context * options.team.tensor > 1),
      sharded_(lockstep::fully_shard(*network_.module, world,
                                     shard_options(network_, config, options, dtype, world))) {
  if (options.team.stages > 1) pipeline_.emplace(sharded_);
}

std::vector<at::Tensor> LanguageModel::block_matrices() const {
  std::vector<at::Tensor> matrices;
  for (const auto& named : network_.module->named_parameters()) {
    if (Network::is_in_block(named.key()) && named->dim() >= 2 && named->requires_grad())
      matrices.push_back(named.value());
  }
  return matrices;
}

void LanguageModel::load_pretrained(const ModelConfig& config) {
  const auto rename = [&config](const std::string& stored) {
    return name_in_model(config, stored);
  };
  auto [missing, unexpected] = lockstep::load_weights(
      sharded_, config.folder.value(), lockstep::WeightOptions().rename(rename).strict(false));

  if (missing.empty() && unexpected.empty()) return;
  fail("the weights in '", config.folder->string(),
       "' do not match its config.json. Missing: ", first_few(missing),
       ". Unexpected: ", first_few(unexpected),
       std::ranges::any_of(unexpected, is_adapter)
           ? ". Give the --lora_rank that it was trained with"
           : "",
       missing.empty() || !std::filesystem::exists(*config.folder / "adapter")
           ? ""
           : ". If it was saved without frozen weights, give its base as --model, and its adapter/ "
             "as --adapter");
}

at::Tensor LanguageModel::train(const std::vector<Batch>& batches,
                                const lockstep::GradScaler& scaler) {
  network_.module->train();
  if (pipeline_) return pipeline_->step(prepare(batches), scaler);
  return sum_of_losses(batches, [&](const at::Tensor& loss, double weight) {
    sharded_.backward(scaler.scale(loss), weight);
  });
}

at::Tensor LanguageModel::evaluate(const std::vector<Batch>& batches) {
  const torch::NoGradGuard no_grad;
  network_.module->eval();
  if (pipeline_) return pipeline_->evaluate(prepare(batches));
  return sum_of_losses(batches, [](const at::Tensor& /*loss*/, double /*weight*/) {});
}

at::Tensor LanguageModel::logits(const at::Tensor& tokens) {
  return from_logits(tokens, std::identity());
}

Tokens LanguageModel::generate(const Tokens& prompt, std::int64_t count, std::int64_t context) {
  const auto draw = [](const at::Tensor& all) {
    return all[0][-1].div(kTemperature).softmax(0).multinomial(1);
  };
  at::Tensor tokens = at::tensor(prompt).to(sharded_.world().device());
  for (std::int64_t i = 0; i < count; ++i)
    tokens = at::cat({tokens, from_logits(tokens.slice(0, -context).unsqueeze(0), draw)});
  tokens = tokens.cpu();
  const auto* first = tokens.const_data_ptr<std::int64_t>();
  return {first, first + tokens.numel()};
}

std::vector<lockstep::MicroBatch> LanguageModel::prepare(const std::vector<Batch>& batches) const {
  return c10::fmap(batches, [&](const Batch& batch) {
    // To pick rows, teammates would have to exchange them.
    lockstep::MicroBatch made =
        micro_batch_of(batch, sharded_.world().device(), /*picks_targets=*/!is_cut_,
                       /*marks_padding=*/balance() != nullptr);
    made.data.front() = sharded_.cut_tokens(made.data.front(), 1);
    return made;
  });
}

at::Tensor LanguageModel::sum_of_losses(
    const std::vector<Batch>& batches,
    const std::function<void(const at::Tensor&, double)>& use) const {
  at::Tensor sum = at::zeros({}, at::device(sharded_.world().device()).dtype(at::kDouble));
  for (const lockstep::MicroBatch& batch : prepare(batches)) {
    const at::Tensor loss = network_.head.loss(network_.backbone(batch), batch);
    use(loss, batch.weight);
    sum.add_(loss.detach());
  }
  return sum;
}

at::Tensor LanguageModel::from_logits(
    const at::Tensor& tokens, const std::function<at::Tensor(const at::Tensor&)>& use) const {
  using Tensors = lockstep::PipelinePlan::Tensors;
  const torch::NoGradGuard no_grad;
  network_.module->eval();
  const lockstep::MicroBatch batch = micro_batch_of(tokens.to(sharded_.world().device()));
  const auto finish = [&](const at::Tensor& hidden) {
    return use(lockstep::whole(network_.head.logits(hidden)));
  };
  if (!pipeline_) return finish(network_.backbone(batch).x);
  return pipeline_->forward({batch}, [&](const Tensors& in, const lockstep::MicroBatch& /*batch*/) {
    return Tensors{finish(network_.last_norm(in[0]))};
  })[0][0];
}

}  // namespace transformer
