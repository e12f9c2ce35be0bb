#include "lockstep/examples/transformer/language_model.h"

#include <algorithm>
#include <set>
#include <utility>

#include "absl/strings/str_join.h"
#include "lockstep/examples/transformer/model/gpt2.h"
#include "lockstep/examples/transformer/model/llama.h"
#include "lockstep/examples/transformer/model/stored_names.h"
#include "lockstep/fsdp/checkpoint/weights.h"
#include "lockstep/fsdp/deferred_init.h"
#include "lockstep/fsdp/recompute.h"
#include "lockstep/operators/fused.h"
#include "lockstep/tools/transformer/fail.h"

namespace transformer {
namespace {

// Below 1, a small model's text has fewer stray characters.
constexpr double kTemperature = 0.8;

lockstep::ShardOptions shard_options(const ModelOptions& options, c10::ScalarType dtype,
                                     const lockstep::World& world) {
  lockstep::ShardOptions sharding;
  sharding.strategy(options.strategy).offload(options.offload);
  if (options.replicas > 1) {
    sharding.mesh(lockstep::Mesh(world, {{"replicate", options.replicas}, {"shard", -1}}));
  }
  if (dtype != at::kFloat) {
    sharding.mixed_precision(lockstep::MixedPrecisionPolicy().param_dtype(dtype));
  }
  return sharding;
}

std::shared_ptr<Gpt2Impl> build_module(const Gpt2Config& config, const ModelOptions& options) {
  auto gpt2 = std::make_shared<Gpt2Impl>(config);
  if (options.lora_rank > 0) add_lora(*gpt2, *gpt2->transformer->h, options.lora_rank);
  if (options.recompute) {
    gpt2->transformer->call_block = [](Gpt2Block block, const at::Tensor& x) {
      return lockstep::recompute(std::move(block), x);
    };
  }
  return gpt2;
}

std::shared_ptr<LlamaImpl> build_module(const LlamaConfig& config, const ModelOptions& options) {
  auto llama = std::make_shared<LlamaImpl>(config, options.fused);
  if (options.lora_rank > 0) add_lora(*llama, *llama->model->layers, options.lora_rank);
  if (options.recompute) {
    llama->model->call_block = [](LlamaBlock block, const at::Tensor& x,
                                  const at::Tensor& rotation) {
      return lockstep::recompute(std::move(block), x, rotation);
    };
  }
  return llama;
}

bool is_block(const std::string& /*path*/, const torch::nn::Module& module) {
  return module.as<Gpt2Block>() != nullptr || module.as<LlamaBlock>() != nullptr;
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

LanguageModel LanguageModel::build(const ModelConfig& config, const ModelOptions& options,
                                   c10::ScalarType dtype, const lockstep::World& world,
                                   bool will_be_loaded) {
  const auto build_one = [&](const auto& architecture) -> LanguageModel {
    const auto factory = [&] { return build_module(architecture, options); };
    const auto model =
        will_be_loaded ? lockstep::deferred_load(factory) : lockstep::deferred_init(factory);
    const auto backbone = [model](const at::Tensor& tokens) { return model->backbone(tokens); };
    return {{model, backbone, model->head()},
            options.fused,
            world,
            shard_options(options, dtype, world).units(is_block)};
  };
  return std::visit(build_one, config.architecture);
}

LanguageModel::LanguageModel(Network network, bool fused, const lockstep::World& world,
                             const lockstep::ShardOptions& options)
    : network_(std::move(network)),
      fused_(fused),
      sharded_(lockstep::fully_shard(*network_.module, world, options)) {}

std::int64_t LanguageModel::parameter_count() const {
  std::int64_t count = 0;
  for (const at::Tensor& parameter : sharded_.parameters()) count += parameter.numel();
  return count;
}

void LanguageModel::load_pretrained(const ModelConfig& config) {
  const auto rename = [&config](const std::string& stored) {
    return name_in_model(config, stored);
  };
  auto [missing, unexpected] = lockstep::load_weights(
      sharded_, config.folder.value(), lockstep::WeightOptions().rename(rename).strict(false));
  std::erase_if(missing, is_adapter);
  if (missing.empty() && unexpected.empty()) return;
  fail("the weights in '", config.folder->string(),
       "' do not match its config.json. Missing: ", first_few(missing),
       ". Unexpected: ", first_few(unexpected),
       std::ranges::any_of(unexpected, is_adapter)
           ? ". Give the --lora_rank that it was trained with"
           : "");
}

void LanguageModel::merge_lora() { transformer::merge_lora(*network_.module); }

std::vector<std::string> LanguageModel::parameter_names() const {
  std::vector<std::string> names;
  std::set<const c10::TensorImpl*> seen;
  for (const auto& item : network_.module->named_parameters()) {
    if (seen.insert(item.value().unsafeGetTensorImpl()).second) names.push_back(item.key());
  }
  return names;
}

std::vector<std::string> LanguageModel::adapter_names() const {
  std::vector<std::string> names = parameter_names();
  std::erase_if(names, std::not_fn(is_adapter));
  return names;
}

at::Tensor LanguageModel::training_loss(const Batch& batch) {
  network_.module->train();
  return loss(batch);
}

at::Tensor LanguageModel::evaluation_loss(const Batch& batch) {
  const torch::NoGradGuard no_grad;
  network_.module->eval();
  return loss(batch);
}

at::Tensor LanguageModel::logits(const at::Tensor& tokens) {
  const torch::NoGradGuard no_grad;
  network_.module->eval();
  const at::Tensor hidden = network_.backbone(tokens.to(sharded_.world().device()));
  return torch::linear(hidden, network_.head).to(at::kFloat);
}

Tokens LanguageModel::generate(const Tokens& prompt, std::int64_t count, std::int64_t context) {
  at::Tensor tokens = to_device(prompt);
  for (std::int64_t i = 0; i < count; ++i) {
    const at::Tensor next = logits(tokens.slice(0, -context).unsqueeze(0))[0][-1];
    tokens = torch::cat({tokens, (next / kTemperature).softmax(0).multinomial(1)});
  }
  tokens = tokens.cpu();
  const auto* first = tokens.const_data_ptr<std::int64_t>();
  return {first, first + tokens.numel()};
}

at::Tensor LanguageModel::loss(const Batch& batch) {
  const at::Tensor hidden =
      network_.backbone(to_device(batch.inputs).view({batch.rows, -1})).flatten(0, 1);
  const at::Tensor targets = to_device(batch.targets);
  if (fused_) {
    return lockstep::linear_cross_entropy(
        hidden, network_.head, targets,
        lockstep::LinearCrossEntropyOptions().ignore_index(kNoTarget).reduction(
            at::Reduction::Sum));
  }
  // The logits are the largest activation, and backward does not need them, so they die here.
  const at::Tensor logits = torch::linear(hidden, network_.head).to(at::kFloat);
  return torch::cross_entropy_loss(logits, targets, /*weight=*/{}, at::Reduction::Sum, kNoTarget);
}

// A copy from memory that is not pinned may make the host wait for the device.
at::Tensor LanguageModel::to_device(at::IntArrayRef tokens) const {
  const c10::Device device = sharded_.world().device();
  const at::Tensor on_host = at::tensor(tokens, at::kLong);
  return device.is_cpu() ? on_host : on_host.pin_memory().to(device, /*non_blocking=*/true);
}

}  // namespace transformer
