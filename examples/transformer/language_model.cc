#include "lockstep/examples/transformer/language_model.h"

#include <algorithm>
#include <utility>

#include <numeric>
#include "absl/strings/str_join.h"
#include "lockstep/examples/transformer/layout.h"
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

lockstep::ShardOptions shard_options(const ModelConfig& config, const ModelOptions& options,
                                     c10::ScalarType dtype, const lockstep::World& world) {
  lockstep::ShardOptions sharding = layout_for(config, options, world);
  sharding.offload(options.offload).lora(options.lora);
  // Frozen weights may be narrower than float.
  if (dtype != at::kFloat || options.lora) {
    sharding.mixed_precision(lockstep::MixedPrecisionPolicy().param_dtype(dtype));
  }
  return sharding;
}

template <typename Block, typename Context>
at::Tensor recompute_block(Block block, const at::Tensor& x, const Context& context) {
  return lockstep::recompute([block = std::move(block), context](
                                 const at::Tensor& input) mutable { return block(input, context); },
                             x);
}

void narrow_frozen(const torch::nn::Module& module, const ModelConfig& config,
                   const FrozenDtypes& frozen) {
  const auto parameters = module.named_parameters();
  for (const auto& [stored, dtype] : frozen) {
    const at::Tensor* parameter = parameters.find(name_in_model(config, stored).value_or(""));
    if (parameter != nullptr) parameter->set_data(parameter->detach().to(dtype));
  }
}

std::shared_ptr<Gpt2Impl> build_module(const Gpt2Config& config, const ModelOptions& options) {
  auto gpt2 = std::make_shared<Gpt2Impl>(config);
  if (options.recompute) {
    gpt2->transformer->call_block = [](Gpt2Block block, const at::Tensor& x,
                                       const Packing& packing) {
      return recompute_block(std::move(block), x, packing);
    };
  }
  return gpt2;
}

std::shared_ptr<LlamaImpl> build_module(const LlamaConfig& config, const ModelOptions& options) {
  auto llama = std::make_shared<LlamaImpl>(config, options.fused);
  if (options.recompute) {
    llama->model->call_block = [](LlamaBlock block, const at::Tensor& x,
                                  const Positions& positions) {
      return recompute_block(std::move(block), x, positions);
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
                                   bool will_be_loaded, const FrozenDtypes& frozen) {
  const auto build_one = [&](const auto& architecture) -> LanguageModel {
    const auto factory = [&] {
      auto module = build_module(architecture, options);
      narrow_frozen(*module, config, frozen);
      return module;
    };
    const auto model =
        will_be_loaded ? lockstep::deferred_load(factory) : lockstep::deferred_init(factory);
    const auto backbone = [model](const at::Tensor& tokens, const Packing& packing) {
      return model->backbone(tokens, packing);
    };
    return {{model, backbone, model->head(), config.logit_cap()},
            options,
            world,
            shard_options(config, options, dtype, world).units(is_block)};
  };
  return std::visit(build_one, config.architecture);
}

LanguageModel::LanguageModel(Network network, const ModelOptions& options,
                             const lockstep::World& world, const lockstep::ShardOptions& sharding)
    : network_(std::move(network)),
      fused_(options.fused),
      has_teammates_(options.team.size() > 1),
      sharded_(lockstep::fully_shard(*network_.module, world, sharding)) {}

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
  return lockstep::whole(logits_of(network_.backbone(tokens.to(sharded_.world().device()), {})));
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
  const at::Tensor tokens = sharded_.cut_tokens(to_device(batch.inputs).view({batch.rows, -1}), 1);
  at::Tensor hidden = network_.backbone(tokens, packing_of(batch)).flatten(0, 1);
  Tokens places;
  Tokens wanted;
  for (std::int64_t place = 0; place < std::ssize(batch.targets); ++place) {
    // Prompts and padding need no logits. But teammates would have to exchange the other rows.
    if (batch.targets[place] == kNoTarget && !has_teammates_) continue;
    places.push_back(place);
    wanted.push_back(batch.targets[place]);
  }
  if (places.size() < batch.targets.size()) hidden = hidden.index_select(0, to_device(places));
  const at::Tensor targets = to_device(wanted);
  if (fused_) {
    return lockstep::linear_cross_entropy(hidden, network_.head, targets,
                                          lockstep::LinearCrossEntropyOptions()
                                              .ignore_index(kNoTarget)
                                              .soft_cap(network_.logit_cap)
                                              .reduction(at::Reduction::Sum));
  }
  // The logits are the largest activation, and backward does not need them, so they die here.
  return torch::cross_entropy_loss(logits_of(hidden), targets, /*weight=*/{}, at::Reduction::Sum,
                                   kNoTarget);
}

Packing LanguageModel::packing_of(const Batch& batch) const {
  if (batch.lengths.empty()) return {};
  Tokens positions(batch.inputs.size());
  auto start = positions.begin();
  for (const std::int64_t length : batch.lengths) {
    std::iota(start, start + length, 0);
    start += length;
  }
  return {batch.lengths, to_device(positions).view({batch.rows, -1})};
}

at::Tensor LanguageModel::logits_of(const at::Tensor& hidden) const {
  const at::Tensor logits = torch::linear(hidden, network_.head).to(at::kFloat);
  const std::optional<double> cap = network_.logit_cap;
  return cap ? (logits / *cap).tanh() * *cap : logits;
}

// A copy from memory that is not pinned may make the host wait for the device.
at::Tensor LanguageModel::to_device(at::IntArrayRef tokens) const {
  const c10::Device device = sharded_.world().device();
  const at::Tensor on_host = at::tensor(tokens, at::kLong);
  return device.is_cpu() ? on_host : on_host.pin_memory().to(device, /*non_blocking=*/true);
}

}  // namespace transformer
