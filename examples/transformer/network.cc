#include "lockstep/examples/transformer/network.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lockstep/examples/transformer/data/dataset.h"
#include "lockstep/examples/transformer/model/gpt2.h"
#include "lockstep/examples/transformer/model/llama.h"
#include "lockstep/examples/transformer/model/stored_names.h"
#include "lockstep/fsdp/deferred_init.h"
#include "lockstep/fsdp/recompute.h"
#include "lockstep/operators/fused.h"

namespace transformer {
namespace {

using lockstep::MicroBatch;
using Tensors = lockstep::PipelinePlan::Tensors;

// A micro-batch's tensors. All but the first of each kind may be undefined.
enum Data : std::uint8_t { kTokens, kPositions, kLengths, kIsReal };
enum Target : std::uint8_t { kTargets, kPlaces };

// A copy from memory that is not pinned may make the host wait for the device.
at::Tensor to_device(at::IntArrayRef tokens, c10::Device device) {
  const at::Tensor on_host = at::tensor(tokens, at::kLong);
  return device.is_cpu() ? on_host : on_host.pin_memory().to(device, /*non_blocking=*/true);
}

Packing packing_of(const MicroBatch& batch) {
  const at::Tensor& lengths = batch.data[kLengths];
  if (!lengths.defined()) return {.is_real = batch.data[kIsReal]};
  const auto* first = lengths.const_data_ptr<std::int64_t>();
  return {{first, first + lengths.numel()}, batch.data[kPositions], batch.data[kIsReal]};
}

// The name of the stack that an expert's weight is in, or else the same.
std::string stack_of(const std::string& name) {
  constexpr std::string_view kExperts = ".experts.";
  const std::size_t at = name.find(kExperts);
  if (at == std::string::npos) return name;
  const bool is_down =
      name.ends_with(".w2.weight") || name.find("down_proj", at) != std::string::npos;
  return name.substr(0, at + kExperts.size()) + (is_down ? "down_proj" : "gate_up_proj");
}

void narrow_frozen(const torch::nn::Module& module, const ModelConfig& config,
                   const FrozenDtypes& frozen) {
  const auto parameters = module.named_parameters();
  for (const auto& [stored, dtype] : frozen) {
    const at::Tensor* parameter =
        parameters.find(stack_of(name_in_model(config, stored).value_or("")));
    if (parameter != nullptr && parameter->scalar_type() != dtype)
      parameter->set_data(parameter->detach().to(dtype));
  }
}

std::shared_ptr<Gpt2Impl> build_module(const Gpt2Config& config, const ModelOptions& options) {
  auto gpt2 = std::make_shared<Gpt2Impl>(config);
  if (options.recompute) {
    gpt2->transformer->call_block = [](Gpt2Block block, const at::Tensor& x,
                                       const Packing& packing) {
      return lockstep::recompute(
          [block = std::move(block), packing](const at::Tensor& input) mutable {
            return block(input, packing);
          },
          x);
    };
  }
  return gpt2;
}

std::shared_ptr<LlamaImpl> build_module(const LlamaConfig& config, const ModelOptions& options) {
  auto llama = std::make_shared<LlamaImpl>(config, options.fused);
  if (options.recompute) {
    llama->model->call_block = [](LlamaBlock block, const at::Tensor& x,
                                  const Positions& positions) {
      const auto run = [block = std::move(block), positions](const Tensors& in) mutable {
        const auto [result, usage] = block(in[0], positions);
        return Tensors{result, usage};
      };
      const Tensors out = lockstep::recompute(run, Tensors{x});
      return Routed{out[0], out[1]};
    };
  }
  return llama;
}

template <typename Norm>
void end_layers(std::vector<std::string> modules, Norm norm, Network& network) {
  network.last_norm = [norm](const at::Tensor& x) mutable { return norm(x); };
  network.layers.loss(std::move(modules), [norm = network.last_norm, head = network.head](
                                              const Tensors& in, const MicroBatch& batch) {
    return head.loss({norm(in[0]), head.balance ? in.back() : at::Tensor()}, batch);
  });
}

void list_layers(Gpt2Impl& gpt2, Network& network) {
  const auto body = gpt2.transformer.ptr();
  network.layers.layer({"transformer.wte", "transformer.wpe"},
                       [body](const Tensors& in, const MicroBatch& batch) {
                         return Tensors{body->embed(in[kTokens], packing_of(batch))};
                       });
  for (std::size_t layer = 0; layer < body->h->size(); ++layer) {
    network.layers.layer({absl::StrCat("transformer.h.", layer)},
                         [body, layer](const Tensors& in, const MicroBatch& batch) {
                           return Tensors{body->call_block(body->h->ptr<Gpt2BlockImpl>(layer),
                                                           in[0], packing_of(batch))};
                         });
  }
  end_layers({"transformer.ln_f", "transformer.wte"}, body->ln_f, network);
}

Tensors listed(const LlamaBackboneImpl::Carried& carried) {
  return {carried.x, carried.rotation, carried.sliding_rotation, carried.usage};
}

void list_layers(LlamaImpl& llama, Network& network) {
  const auto body = llama.model.ptr();
  const LlamaConfig& config = body->config;
  if (config.mixture)
    network.head.balance = std::make_shared<RouterBalance>(*config.mixture, config.mixing_layers());
  network.layers.layer({"model.embed_tokens"}, [body](const Tensors& in, const MicroBatch& batch) {
    return listed(body->embed(in[kTokens], packing_of(batch)));
  });
  for (std::int64_t layer = 0; layer < config.num_hidden_layers; ++layer) {
    std::optional<double> cost;
    if (config.layer_mixes(layer))
      cost = static_cast<double>(parameter_count(body->layers[layer]->parameters()) -
                                 config.unchosen_parameters());
    network.layers.layer(
        {absl::StrCat("model.layers.", layer)},
        [body, layer](const Tensors& in, const MicroBatch& batch) {
          return listed(body->run_block(layer, {in[0], in[1], in[2], in[3]}, packing_of(batch)));
        },
        cost);
  }
  end_layers({"model.norm", llama.lm_head ? "lm_head" : "model.embed_tokens"}, body->norm, network);
}

}  // namespace

at::Tensor Head::logits(const at::Tensor& hidden) const {
  const at::Tensor plain = torch::linear(hidden, weight).to(at::kFloat);
  return logit_cap ? (plain / *logit_cap).tanh() * *logit_cap : plain;
}

std::int64_t parameter_count(const std::vector<at::Tensor>& parameters) {
  std::int64_t count = 0;
  for (const at::Tensor& parameter : parameters) count += parameter.numel();
  return count;
}

at::Tensor Head::loss(const Routed& hidden, const MicroBatch& batch) const {
  const at::Tensor sum = cross_entropy(hidden.x, batch);
  return balance ? balance->add_to(sum, hidden.usage, batch.weight) : sum;
}

at::Tensor Head::cross_entropy(const at::Tensor& hidden, const MicroBatch& batch) const {
  const at::Tensor& places = batch.target[kPlaces];
  const at::Tensor rows =
      places.defined() ? hidden.flatten(0, 1).index_select(0, places) : hidden.flatten(0, 1);
  if (fused) {
    return lockstep::linear_cross_entropy(
        rows, weight, batch.target[kTargets],
        lockstep::LinearCrossEntropyOptions().ignore_index(kNoTarget).soft_cap(logit_cap).reduction(
            at::Reduction::Sum));
  }
  // The logits are the largest activation, and backward does not need them, so they die here.
  return torch::cross_entropy_loss(logits(rows), batch.target[kTargets], /*weight=*/{},
                                   at::Reduction::Sum, kNoTarget);
}

Network Network::build(const ModelConfig& config, const ModelOptions& options, bool will_be_loaded,
                       const FrozenDtypes& frozen) {
  const auto build_one = [&](const auto& architecture) {
    const auto factory = [&] {
      auto module = build_module(architecture, options);
      narrow_frozen(*module, config, frozen);
      return module;
    };
    const auto model =
        will_be_loaded ? lockstep::deferred_load(factory) : lockstep::deferred_init(factory);
    Network network{.module = model,
                    .backbone =
                        [model](const MicroBatch& batch) {
                          return Routed{model->backbone(batch.data[kTokens], packing_of(batch))};
                        },
                    .layers = {},
                    .last_norm = {},
                    .head = {model->head(), config.logit_cap(), options.fused, nullptr}};
    list_layers(*model, network);
    return network;
  };
  return std::visit(build_one, config.architecture);
}

bool Network::is_block(const std::string& /*path*/, const torch::nn::Module& module) {
  return module.as<Gpt2Block>() != nullptr || module.as<LlamaBlock>() != nullptr;
}

MicroBatch micro_batch_of(const Batch& batch, c10::Device device, bool picks_targets,
                          bool marks_padding) {
  MicroBatch made = micro_batch_of(to_device(batch.inputs, device).view({batch.rows, -1}));
  made.weight = static_cast<double>(batch.target_count);
  if (!batch.lengths.empty()) {
    Tokens positions(batch.inputs.size());
    auto start = positions.begin();
    for (const std::int64_t length : batch.lengths) {
      std::iota(start, start + length, 0);
      start += length;
    }
    made.data[kPositions] = to_device(positions, device).view({batch.rows, -1});
    made.data[kLengths] = at::tensor(batch.lengths);
  }
  const std::int64_t length = made.data[kTokens].size(1);
  if (marks_padding && std::ranges::min(batch.row_lengths) < length)
    made.data[kIsReal] = at::arange(length, made.data[kTokens].options())
                             .lt(to_device(batch.row_lengths, device).unsqueeze(1));
  Tokens places;
  Tokens targets;
  for (std::int64_t place = 0; place < std::ssize(batch.targets); ++place) {
    if (batch.targets[place] == kNoTarget && picks_targets) continue;
    places.push_back(place);
    targets.push_back(batch.targets[place]);
  }
  made.target = {to_device(targets, device),
                 places.size() < batch.targets.size() ? to_device(places, device) : at::Tensor()};
  return made;
}

MicroBatch micro_batch_of(const at::Tensor& tokens) { return {.data = {tokens, {}, {}, {}}}; }

}  // namespace transformer
