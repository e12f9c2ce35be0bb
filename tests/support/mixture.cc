#include "lockstep/tests/support/mixture.h"

#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>

#include "lockstep/fsdp/libtorch/paged_storage.h"
#include "lockstep/fsdp/recompute.h"

namespace lockstep::testing {
namespace {

namespace nn = torch::nn;
using Tensors = PipelinePlan::Tensors;

constexpr std::int64_t kWidth = 8;
constexpr std::int64_t kClasses = 11;

struct Block : nn::Module {
  explicit Block(const MixtureModel& kind)
      : kind(kind),
        up(register_module("up", nn::Linear(kWidth, 6))),
        down(register_module("down", nn::Linear(6, kWidth))),
        router(register_module("router", nn::Linear(kWidth, kind.experts))),
        experts(register_module("experts", make_experts(kind.experts))) {}

  at::Tensor forward(const at::Tensor& input) {
    const at::Tensor x = input + down(up(input).tanh());
    auto [gates, choices] = router(x).softmax(-1).topk(2);
    if (kind.prefers_one) choices = choices.mul(0).add(3);
    return x +
           (is_sharded() ? experts(x, choices, gates) : mix_plainly(experts, x, choices, gates));
  }
  bool is_sharded() const { return internal::is_paged(router->weight); }

  MixtureModel kind;
  nn::Linear up;
  nn::Linear down;
  nn::Linear router;
  Experts experts;
};

}  // namespace

Experts make_experts(std::int64_t count, std::int64_t inner) {
  std::vector<ExpertWeight> weights{
      {"up", at::randn({count, inner, kWidth}) / 3, {"left.weight", "right.weight"}},
      {"bias", at::randn({count, inner})},
      {"down", at::randn({count, kWidth, inner}) / 3, {"down.weight"}}};
  return Experts(weights, [](const at::Tensor& rows, const LocalExperts& own) {
    return own.linear((own.linear(rows, "up") + own.by_row("bias")).tanh(), "down");
  });
}

at::Tensor mix_plainly(const Experts& layer, const at::Tensor& tokens, const at::Tensor& choices,
                       const at::Tensor& gates) {
  const std::vector<at::Tensor> weights = layer->parameters();
  at::Tensor sum = at::zeros_like(tokens);
  for (std::int64_t i = 0; i < weights[0].size(0); ++i) {
    const at::Tensor own =
        at::linear(at::linear(tokens, weights[0][i], weights[1][i]).tanh(), weights[2][i]);
    sum = sum + (own * (gates * choices.eq(i)).sum(-1, /*keepdim=*/true));
  }
  return sum;
}

TestModel make_mixture(MixtureModel kind) {
  const auto net = std::make_shared<nn::Module>();
  auto embed = net->register_module("embed", nn::Embedding(kClasses, kWidth));
  PipelinePlan plan = PipelinePlan().layer(
      {"embed"}, [embed](const at::Tensor& tokens) { return embed->forward(tokens); });
  std::vector<std::function<at::Tensor(const at::Tensor&)>> blocks;
  for (const std::string name : {"0", "1", "2", "3"}) {
    const auto block = net->register_module(name, std::make_shared<Block>(kind));
    for (const ExpertWeight& weight : block->experts->weights())
      weight.values.requires_grad_(!kind.freezes_experts ||
                                   (name != "1" && (name != "2" || weight.name != "bias")));
    plan.layer({name}, blocks.emplace_back([block](const at::Tensor& x) {
      const auto run = [block](const at::Tensor& input) { return block->forward(input); };
      return block->kind.recomputes && block->is_sharded() ? recompute(run, x) : run(x);
    }));
  }
  net->to(at::kDouble);
  const auto loss = [embed](const Tensors& in, const MicroBatch& batch) {
    return at::cross_entropy_loss(at::linear(in[0], embed->weight).flatten(0, 1),
                                  batch.target[0].flatten()) *
           batch.weight;
  };
  const auto micro_batch = [embed](const Batch& batch) {
    const auto length = 1 + static_cast<std::int64_t>(batch.seed % 5);
    const at::Tensor tokens = random_values({2, batch.items, length, kClasses}, batch.seed)
                                  .argmax(-1)
                                  .to(embed->weight.device());
    return MicroBatch{{batch.cut(tokens[0])}, {tokens[1]}, static_cast<double>(batch.items)};
  };
  const auto whole_loss = [=](const Batch& batch) {
    const MicroBatch given = micro_batch(batch);
    at::Tensor x = embed->forward(given.data[0]);
    for (unsigned i = 0; i < blocks.size(); ++i) {
      if ((batch.path & (1U << i)) == 0) x = blocks[i](x);
    }
    return loss({x}, given);
  };
  const auto cuts =
      TensorParallelPlan().columns("?.up").rows("?.down").sequence_parallel(kind.sequence_parallel);
  return {net, whole_loss, ShardOptions().units_named("[0-3]").tensor_parallel(cuts),
          plan.loss({"embed"}, loss), micro_batch};
}

}  // namespace lockstep::testing
