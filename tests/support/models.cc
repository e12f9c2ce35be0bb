#include "lockstep/tests/support/models.h"

#include <ATen/CPUGeneratorImpl.h>
#include <torch/nn.h>

#include "lockstep/examples/transformer/model/gpt2.h"
#include "lockstep/fsdp/libtorch/paged_storage.h"
#include "lockstep/fsdp/recompute.h"
#include "lockstep/operators/fused.h"

namespace lockstep::testing {
namespace {

namespace nn = torch::nn;

constexpr std::int64_t kWidth = 8;

// Holds whatever a factory registers.
struct Container : nn::Module {
  template <typename Holder>
  Holder add(const std::string& name, Holder holder) {
    return register_module(name, std::move(holder));
  }
  nn::Linear linear(const std::string& name, std::int64_t width = kWidth) {
    return add(name, nn::Linear(width, width));
  }
  std::shared_ptr<Container> child(const std::string& name) {
    return register_module(name, std::make_shared<Container>());
  }
};

using Input = std::function<at::Tensor(at::IntArrayRef sizes)>;
using Forward = std::function<at::Tensor(const Batch&, const Input&)>;

// The loss is the squared distance of `forward`'s result from a random target.
TestModel finish(const std::shared_ptr<nn::Module>& module, const ShardOptions& units,
                 const Forward& forward) {
  module->to(at::kDouble);
  const at::Tensor first = module->parameters().front();
  const auto loss = [=](const Batch& batch) {
    const Input input = [&](at::IntArrayRef sizes) {
      return batch.cut(random_values(sizes, batch.seed).to(first.device()));
    };
    const at::Tensor output = forward(batch, input);
    const at::Tensor target = random_values(output.sizes(), ~batch.seed).to(output.device());
    const std::int64_t per_item = output.numel() / std::max<std::int64_t>(batch.items, 1);
    return (output - target).square().sum() / std::max<std::int64_t>(per_item, 1);
  };
  return {module, loss, units};
}

ShardOptions children() {
  return ShardOptions().units([](const std::string& path, const nn::Module& /*module*/) {
    return !path.empty() && path.find('.') == std::string::npos;
  });
}

bool runs_plainly(const at::Tensor& parameter) {
  return !internal::is_paged(parameter) && parameter.scalar_type() == at::kDouble;
}

// `x` is [items, 3, kWidth].
at::Tensor gated_block(const at::Tensor& x, const at::Tensor& gain, const at::Tensor& weight,
                       bool uses_gelu) {
  const at::Tensor angles = random_values({3, 2}, 5).to(x.device());
  const at::Tensor cos = angles.cos();
  const at::Tensor sin = angles.sin();
  const bool plain = runs_plainly(gain);
  const at::Tensor normed = plain ? x * (x.square().mean(-1, true) + 0.01).rsqrt() * gain
                                  : lockstep::rms_norm(x, gain, 0.01);
  const std::vector<at::Tensor> both = normed.matmul(weight).chunk(2, -1);
  const at::Tensor heads = both[1].unflatten(-1, {2, 4});
  if (!plain) {
    const at::Tensor up = rope(heads, cos, sin).flatten(2);
    return x + (uses_gelu ? geglu(both[0], up) : swiglu(both[0], up));
  }
  const std::vector<at::Tensor> halves = heads.chunk(2, -1);
  const at::Tensor up = torch::cat({halves[0] * cos.unsqueeze(1) - halves[1] * sin.unsqueeze(1),
                                    halves[1] * cos.unsqueeze(1) + halves[0] * sin.unsqueeze(1)},
                                   -1);
  return x + ((uses_gelu ? torch::gelu(both[0]) : torch::silu(both[0])) * up.flatten(2));
}

constexpr std::int64_t kLayerWidth = 12;

nn::TransformerEncoderLayer encoder_layer() {
  return nn::TransformerEncoderLayer(nn::TransformerEncoderLayerOptions(kLayerWidth, 6)
                                         .dim_feedforward(18)
                                         .dropout(0)
                                         .activation(torch::kGELU));
}

TensorParallelPlan plan_for_layers(bool sequence_parallel) {
  return TensorParallelPlan()
      .columns("*.*.in_proj_weight", /*groups=*/3)
      .rows("*.*.out_proj")
      .columns("*.linear1")
      .rows("*.linear2")
      .sequence_parallel(sequence_parallel);
}

TestModel branching(bool frozen_tower, std::optional<CutModel> cut) {
  const auto net = std::make_shared<Container>();
  const at::Tensor gain = net->register_parameter("gain", torch::ones({kWidth}));
  auto first = net->linear("first");
  auto tower = net->linear("tower");
  constexpr std::int64_t kWide = 12;
  auto second = net->add("second", nn::Linear(cut ? kWide : kWidth, kWidth));
  std::vector<nn::Linear> experts;
  for (int i = 0; i < 4; ++i) experts.push_back(net->linear("expert" + std::to_string(i)));
  const auto unit = net->child("heads");
  std::vector<nn::Linear> heads{unit->linear("a"), unit->linear("b"), unit->linear("c")};
  for (at::Tensor& parameter : tower->parameters()) parameter.set_requires_grad(!frozen_tower);
  ShardOptions units = children();
  nn::Linear wide = nullptr;
  if (cut) {
    wide = net->add("wide", nn::Linear(kWidth, kWide));
    units.tensor_parallel(TensorParallelPlan()
                              .columns("wide", cut->groups)
                              .rows("second")
                              .sequence_parallel(cut->sequence_parallel));
  }
  const auto run_second = [=](const at::Tensor& x) {
    const at::Tensor input = wide ? at::linear(x, wide->weight, wide->bias).sin() : x;
    return at::linear(input, second->weight, second->bias).tanh();
  };
  return finish(net, units, [=](const Batch& batch, const Input& input) mutable {
    const auto takes = [&](unsigned bit) { return (batch.path & bit) != 0; };
    at::Tensor x = first(input({batch.items, kWidth}) * gain).tanh();
    if (takes(path::kEarlyExit)) return x;
    if (takes(path::kTower)) x = x + tower(x).tanh();
    x = cut && cut->recomputes ? recompute(run_second, x) : run_second(x);
    if (takes(path::kTowerAgain)) x = x + tower(x).tanh();
    for (unsigned i = 0; i < experts.size(); ++i) {
      if (takes(path::kFirstExpert << i)) x = x + experts[i](x).tanh();
    }
    at::Tensor y = x;
    for (unsigned i = 0; i < heads.size(); ++i) {
      if (takes(path::kHeadA << i)) y = y + heads[i](x);
    }
    return y;
  });
}

}  // namespace

std::vector<std::string> TestModel::parameter_names() const {
  return module->named_parameters().keys();
}
std::vector<at::Tensor> TestModel::parameters() const { return module->parameters(); }
std::vector<at::Tensor> TestModel::buffers() const { return module->buffers(); }
at::Tensor TestModel::parameter(const std::string& name) const {
  return module->named_parameters()[name];
}
void TestModel::zero_grad(bool set_to_none) const { module->zero_grad(set_to_none); }
void TestModel::move_to(c10::Device device) const { module->to(device); }

void TestModel::convert_to(at::ScalarType dtype) const { module->to(dtype); }

at::Tensor random_values(at::IntArrayRef sizes, std::uint64_t seed) {
  return torch::randn(sizes, at::detail::createCPUGenerator(seed), at::kDouble);
}

TestModel make_gpt() {
  transformer::Gpt2 gpt(transformer::Gpt2Config{
      .vocab_size = 19, .n_positions = 8, .n_embd = 16, .n_layer = 3, .n_head = 2});
  return finish(gpt.ptr(), ShardOptions().units<transformer::Gpt2BlockImpl>(),
                [=](const Batch& batch, const Input& input) mutable {
                  return gpt(input({batch.items, 6, 19}).argmax(-1));
                });
}

TestModel make_transformer_encoder() {
  const auto layer = nn::TransformerEncoderLayerOptions(kWidth, 2).dim_feedforward(12).dropout(0);
  nn::TransformerEncoder encoder(nn::TransformerEncoderOptions(layer, 3));
  return finish(encoder.ptr(), ShardOptions().units<nn::TransformerEncoderLayerImpl>(),
                [=](const Batch& batch, const Input& input) mutable {
                  return encoder(input({4, batch.items, kWidth}));
                });
}

TestModel make_vision_transformer(bool sequence_parallel) {
  const auto net = std::make_shared<Container>();
  auto patches = net->add("patches", nn::Conv2d(nn::Conv2dOptions(3, kLayerWidth, 2).stride(2)));
  const at::Tensor first = net->register_parameter("first", torch::randn({1, 1, kLayerWidth}));
  const at::Tensor places = net->register_parameter("places", torch::randn({7, 1, kLayerWidth}));
  std::vector layers{net->add("0", encoder_layer()), net->add("1", encoder_layer())};
  auto head = net->add("head", nn::Linear(kLayerWidth, 7));
  return finish(
      net, children().tensor_parallel(plan_for_layers(sequence_parallel).vocabulary("head")),
      [=](const Batch& batch, const Input& input) mutable {
        at::Tensor x = patches(input({batch.items, 6, 4, 3}).permute({0, 3, 1, 2}));
        x = torch::cat({first.expand({1, batch.items, -1}), x.flatten(2).permute({2, 0, 1})}) +
            places;
        x = batch.cut(x.transpose(0, 1)).transpose(0, 1);
        for (auto& layer : layers) x = layer(x);
        return head(x[0]).log_softmax(-1);
      });
}

TestModel make_encoder_decoder(bool sequence_parallel) {
  const auto net = std::make_shared<Container>();
  auto encoder = net->add("encoder", encoder_layer());
  auto decoder = net->add("decoder", encoder_layer());
  auto cross = net->child("cross")->add("attention", nn::MultiheadAttention(kLayerWidth, 6));
  return finish(net, children().tensor_parallel(plan_for_layers(sequence_parallel)),
                [=](const Batch& batch, const Input& input) mutable {
                  const auto tokens = [&](std::int64_t count) {
                    return input({batch.items, count, kLayerWidth}).transpose(0, 1);
                  };
                  const at::Tensor source = tokens(7);
                  const at::Tensor is_padding =
                      torch::arange(7, source.device()).ge(5).expand({batch.items, 7});
                  const at::Tensor memory = encoder(source, at::Tensor(), is_padding);
                  const at::Tensor x =
                      decoder(tokens(5), torch::full({5, 5}, -1e9, source.options()).triu(1));
                  const auto [attended, weights] = cross(x, memory, memory, is_padding);
                  return x + attended + weights.square().sum(-1).t().unsqueeze(-1);
                });
}

TestModel make_lstm() {
  const auto net = std::make_shared<Container>();
  auto lstm = net->add("lstm", nn::LSTM(nn::LSTMOptions(5, 4).num_layers(2).bidirectional(true)));
  auto head = net->linear("head");
  return finish(net, ShardOptions().units({lstm.ptr(), head.ptr()}),
                [=](const Batch& batch, const Input& input) mutable {
                  return head(std::get<0>(lstm(input({4, batch.items, 5}))));
                });
}

TestModel make_convolutional() {
  const auto net = std::make_shared<Container>();
  auto first = net->add("first", nn::Conv2d(nn::Conv2dOptions(3, 4, 3).bias(false)));
  auto norm = net->add("norm", nn::BatchNorm2d(4));
  auto second = net->add("second", nn::Conv2d(4, 4, 3));
  auto up = net->add("up", nn::ConvTranspose2d(4, 2, 2));
  second->weight.set_data(second->weight.contiguous(at::MemoryFormat::ChannelsLast));
  return finish(net, ShardOptions().min_unit_elements(30),
                [=](const Batch& batch, const Input& input) mutable {
                  return up(second(norm(first(input({batch.items, 3, 7, 7}))).relu()).tanh());
                });
}

TestModel make_mlp(int depth, int width) {
  const auto net = std::make_shared<Container>();
  std::vector<nn::Linear> layers;
  for (int i = 0; i < depth; ++i) layers.push_back(net->linear(std::to_string(i), width));
  return finish(net, children(), [=](const Batch& batch, const Input& input) mutable {
    at::Tensor x = input({batch.items, width});
    for (nn::Linear& layer : layers) x = layer(x).tanh() + x;
    return x;
  });
}

TestModel make_residual(bool recompute) {
  const auto net = std::make_shared<Container>();
  auto first = net->linear("first");
  std::vector<std::function<at::Tensor(const at::Tensor&)>> blocks;
  for (const char* name : {"0", "1", "2"}) {
    const auto block = net->child(name);
    auto norm = block->add("norm", nn::LayerNorm(nn::LayerNormOptions({kWidth})));
    auto linear = block->linear("linear");
    blocks.emplace_back([=](const at::Tensor& x) mutable { return x + linear(norm(x)).tanh(); });
  }
  return finish(net, ShardOptions().units_named("[0-9]"),
                [=](const Batch& batch, const Input& input) mutable {
                  const bool sharded = internal::is_paged(first->weight);
                  at::Tensor x = input({batch.items, kWidth});
                  x = first(sharded ? x : x.to(first->weight.dtype()));
                  for (const auto& block : blocks) {
                    x = sharded && recompute ? lockstep::recompute(block, x) : block(x);
                  }
                  return x;
                });
}

TestModel make_lora(int depth) {
  constexpr std::int64_t kWide = 64;
  const auto net = std::make_shared<Container>();
  std::vector<std::array<at::Tensor, 3>> blocks;
  for (int i = 0; i < depth; ++i) {
    const auto block = net->child(std::to_string(i));
    blocks.push_back({block->register_parameter("down", torch::randn({kWide, 2}) / 8),
                      block->register_parameter("up", torch::randn({2, kWide}) / 8),
                      block->register_parameter("base", torch::randn({kWide, kWide}) / 8, false)});
  }
  return finish(net, children(), [=](const Batch& batch, const Input& input) {
    at::Tensor x = input({batch.items, kWide});
    for (const auto& [down, up, base] : blocks) x = (x.mm(base) + x.mm(down).mm(up)).tanh();
    return x;
  });
}

TestModel make_odd_shapes() {
  const auto net = std::make_shared<Container>();
  const at::Tensor scalar = net->register_parameter("scalar", torch::randn({}));
  const at::Tensor one = net->child("a")->register_parameter("one", torch::randn({1}));
  const auto both = net->child("b");
  const at::Tensor three = both->register_parameter("three", torch::randn({3}));
  const at::Tensor matrix = both->register_parameter("matrix", torch::randn({5, 7}));
  const at::Tensor none = net->child("c")->register_parameter("none", torch::randn({0}));
  return finish(net, children(), [=](const Batch& batch, const Input& input) {
    return (input({batch.items, 5}).mm(matrix) * scalar + one).narrow(1, 2, 3) * three + none.sum();
  });
}

TestModel make_reusing() {
  const auto net = std::make_shared<Container>();
  auto twice = net->linear("twice");
  auto middle = net->linear("middle");
  auto last = net->linear("last");
  return finish(net, children(), [=](const Batch& batch, const Input& input) mutable {
    const at::Tensor held = last->weight.t();  // A view that outlives its unit's stay.
    at::Tensor x = twice(input({batch.items, kWidth})).view({batch.items, 2, kWidth / 2});
    x.add_(1);
    x = twice(last(middle(x.flatten(1)).tanh()));
    return x.matmul(held);
  });
}

TestModel make_tied() {
  const auto net = std::make_shared<Container>();
  auto embed = net->add("embed", nn::Embedding(11, kWidth));
  auto shared = net->child("left")->linear("shared");
  net->child("right")->add("shared", shared);
  const auto head = net->child("head");
  head->register_parameter("weight", embed->weight);
  const at::Tensor bias = head->register_parameter("bias", torch::randn({11}));
  return finish(net, children(), [=](const Batch& batch, const Input& input) mutable {
    const at::Tensor x = shared(shared(embed(input({batch.items, 11}).argmax(-1))).tanh());
    return torch::linear(x, embed->weight, bias);
  });
}

TestModel make_fused(FusedModel kind) {
  std::vector<std::string> kept;
  if (kind.keeps_products) kept = {"matmul"};
  constexpr std::int64_t kClasses = 11;
  const auto net = std::make_shared<Container>();
  const at::Tensor bias = net->register_parameter("bias", torch::randn({kClasses}));
  const at::Tensor table =
      net->register_parameter("table", torch::randn({kClasses, kWidth}), !kind.is_partly_frozen);
  std::vector<std::function<at::Tensor(const at::Tensor&)>> blocks;
  for (const bool is_second : {false, true}) {
    const auto block = net->child(is_second ? "1" : "0");
    const at::Tensor gain = block->register_parameter("gain", torch::rand({kWidth}) + 0.5,
                                                      !(is_second && kind.is_partly_frozen));
    const at::Tensor weight = block->register_parameter("weight", torch::randn({kWidth, 16}) / 4);
    blocks.emplace_back(
        [=](const at::Tensor& x) { return gated_block(x, gain, weight, is_second); });
  }
  net->to(at::kDouble);
  const auto loss = [=](const Batch& batch) {
    const at::Tensor tokens =
        random_values({batch.items, 4, kClasses}, batch.seed).argmax(-1).to(table.device());
    // A sharded embedding sums its rows in the reduce's dtype, and so rounds less than the
    // reference.
    const at::Tensor first = batch.cut(tokens.narrow(1, 0, 3));
    at::Tensor x =
        table.scalar_type() == at::kDouble ? torch::embedding(table, first) : table.index({first});
    for (const auto& block : blocks) {
      x = kind.recomputes && internal::is_paged(table)
              ? lockstep::recompute(RecomputeOptions().keep(kept), block, x)
              : block(x);
    }
    const at::Tensor target = tokens.narrow(1, 1, 3);
    const auto options =
        LinearCrossEntropyOptions().ignore_index(0).soft_cap(4).reduction(at::Reduction::Sum);
    if (!runs_plainly(table)) {
      return linear_cross_entropy(
          x, table, target, LinearCrossEntropyOptions(options).bias(bias).max_logit_bytes(256));
    }
    const at::Tensor logits = (torch::linear(x, table, bias) / 4).tanh() * 4;
    return torch::cross_entropy_loss(logits.flatten(0, 1), target.flatten(), {},
                                     options.reduction(), options.ignore_index());
  };
  return {net, loss,
          children().tensor_parallel(TensorParallelPlan()
                                         .vocabulary("table")
                                         .columns("[01]", /*groups=*/2)
                                         .fan_in_fan_out(true)
                                         .sequence_parallel(kind.sequence_parallel))};
}

TestModel make_layered(FusedModel kind) {
  using Tensors = PipelinePlan::Tensors;
  const auto net = std::make_shared<Container>();
  auto embed = net->add("embed", nn::Embedding(11, kWidth));
  embed->weight.requires_grad_(!kind.is_partly_frozen);
  std::vector<PipelinePlan::Layer> layers{[=](const Tensors& in,
                                              const MicroBatch& /*batch*/) mutable {
    const at::Tensor x = embed(in[0]);
    // A skip connection, a mask, a number on the host, nothing, and one that nobody uses.
    return Tensors{x * 2, x.sin(), in[0].gt(2).unsqueeze(-1), at::scalar_tensor(0.5, at::kDouble),
                   {},    x.cos()};
  }};
  PipelinePlan plan = PipelinePlan().layer({"embed"}, layers[0]);
  for (const char* name : {"0", "1", "2", "3", "4", "5"}) {
    const auto block = net->child(name);
    auto up = block->add("up", nn::Linear(kWidth, 12));
    auto down = block->add("down", nn::Linear(12, kWidth));
    const auto mlp = [=](const at::Tensor& x) {
      return at::linear(at::addmm(up->bias, x.flatten(0, 1), up->weight.t()).tanh(), down->weight,
                        down->bias)
          .view_as(x);
    };
    const auto options = RecomputeOptions().keep(
        kind.keeps_products ? std::vector<std::string>{"addmm"} : std::vector<std::string>());
    plan.layer({name}, layers.emplace_back([=](Tensors in, const MicroBatch& /*batch*/) {
      const at::Tensor x = in[0].mul_(in[3].item<double>()) + (in[1] * in[2]);
      in[0] = x + (kind.recomputes && internal::is_paged(up->weight) ? recompute(options, mlp, x)
                                                                     : mlp(x));
      return in;
    }));
  }
  net->to(at::kDouble);
  const auto loss = [=](const Tensors& in, const MicroBatch& batch) {
    return at::cross_entropy_loss(at::linear(in[0], embed->weight).flatten(0, 1),
                                  batch.target[0].flatten()) *
           batch.weight;
  };
  const auto micro_batch = [=](const Batch& batch) {
    const at::Tensor tokens =
        random_values({2, batch.items, 2 + static_cast<std::int64_t>(batch.seed % 5), 11},
                      batch.seed)
            .argmax(-1)
            .to(embed->weight.device());
    return MicroBatch{{batch.cut(tokens[0])}, {tokens[1]}, static_cast<double>(batch.items)};
  };
  const auto whole_loss = [=](const Batch& batch) {
    const MicroBatch given = micro_batch(batch);
    Tensors tensors = given.data;
    for (const PipelinePlan::Layer& layer : layers) tensors = layer(tensors, given);
    return loss(tensors, given);
  };
  const auto cuts =
      TensorParallelPlan().vocabulary("embed").columns("*.up").rows("*.down").sequence_parallel(
          kind.sequence_parallel);
  return {net, whole_loss, children().tensor_parallel(cuts), plan.loss({"embed"}, loss),
          micro_batch};
}

TestModel make_branching(bool frozen_tower) { return branching(frozen_tower, std::nullopt); }

TestModel make_cut(CutModel kind) { return branching(kind.frozen_tower, kind); }

}  // namespace lockstep::testing
