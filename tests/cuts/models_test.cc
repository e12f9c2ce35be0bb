// Unchanged models on teams, against the same models on one rank.

#include <torch/csrc/autograd/autograd.h>
#include "lockstep/examples/transformer/model/llama.h"
#include "lockstep/fsdp/cuts/cut_tensor.h"
#include "lockstep/lockstep.h"
#include "lockstep/tests/support/ranks.h"
#include "lockstep/tests/support/scenario.h"

namespace lockstep::testing {
namespace {

struct Layout {
  std::vector<int> steps;  // By team.
  int context;
  int tensor;
  bool sequence_parallel = true;

  friend std::ostream& operator<<(std::ostream& out, const Layout& layout) {
    return out << layout.steps.size() << " x " << layout.context << " x " << layout.tensor;
  }
};

class StockLayers : public ::testing::TestWithParam<Layout> {
 protected:
  static void expect_parity_of(TestModel (*make)(bool)) {
    const Layout& layout = GetParam();
    expect_parity_on_ranks({.model = [&] { return make(layout.sequence_parallel); },
                            .epochs = {make_epoch(layout.steps)},
                            .clip = 0.5,
                            .tensor_size = layout.tensor,
                            .context_size = layout.context,
                            .token_dimension = 1});
  }
};
INSTANTIATE_TEST_SUITE_P(Layouts, StockLayers,
                         ::testing::Values(Layout{{2}, 1, 2}, Layout{{2}, 1, 3},
                                           Layout{{0, 2}, 1, 2, false}, Layout{{2}, 3, 1},
                                           Layout{{1, 2}, 2, 2}));

TEST_P(StockLayers, AVisionTransformer) { expect_parity_of(make_vision_transformer); }

TEST_P(StockLayers, AnEncoderDecoder) { expect_parity_of(make_encoder_decoder); }

// Of a forward and a backward, none of whose operators may lack a rule.
std::int64_t collectives_of_llama(const World& world, std::int64_t layers, const char* axis,
                                  bool sequence_parallel, bool fused) {
  transformer::LlamaConfig config;
  config.vocab_size = 51;
  config.hidden_size = 16;
  config.intermediate_size = 24;
  config.num_hidden_layers = layers;
  config.num_attention_heads = 4;
  config.num_key_value_heads = 2;
  config.head_dim = 4;
  config.tie_word_embeddings = true;
  transformer::Llama llama(config, fused);
  const auto plan = TensorParallelPlan()
                        .vocabulary("model.embed_tokens")
                        .columns("model.layers.*.*.[qkvgu]*_proj")
                        .rows("model.layers.*.*.[od]*_proj")
                        .sequence_parallel(sequence_parallel);
  const ShardedModel sharded = fully_shard(*llama, world,
                                           ShardOptions()
                                               .units<transformer::LlamaBlockImpl>()
                                               .mesh(Mesh(world, {{axis}}))
                                               .tensor_parallel(plan));
  const at::Tensor tokens = at::arange(18, world.device()).view({2, 9});
  const at::Tensor hidden = llama->backbone(sharded.cut_tokens(tokens, 1), {}).x.flatten(0, 1);
  (fused ? linear_cross_entropy(hidden, llama->head(), tokens.flatten())
         : at::cross_entropy_loss(at::linear(hidden, llama->head()), tokens.flatten()))
      .backward();
  EXPECT_THAT(sharded.stats().operators_without_rule, ::testing::IsEmpty());
  return sharded.stats().team_collectives;
}

TEST(Llama, ABlockTakesAsManyCollectivesAsInMegatron) {
  on_ranks(2, [](const World& world) {
    for (const bool fused : {false, true}) {
      const auto per_block = [&](const char* axis, bool sequence_parallel) {
        return collectives_of_llama(world, 3, axis, sequence_parallel, fused) -
               collectives_of_llama(world, 2, axis, sequence_parallel, fused);
      };
      EXPECT_EQ(per_block("tensor", false), 4);
      EXPECT_EQ(per_block("tensor", true), 10);
      EXPECT_EQ(per_block("context", true), 8);
    }
  });
}

TEST(Cuts, StockLayersHaveRulesForAllOfTheirOperators) {
  on_ranks(2, [](const World& world) {
    const auto [plain, model, sharded] = make_twins(
        world, [] { return make_encoder_decoder(true); },
        [&](ShardOptions& options) { options.mesh(Mesh(world, {{"tensor"}})); });
    model.loss({1}).backward();
    EXPECT_THAT(sharded.stats().operators_without_rule, ::testing::IsEmpty());
  });
}

TEST(Cuts, AGradientPenaltyReachesCutWeights) {
  on_ranks(2, [](const World& world) {
    for (const CutModel kind : {CutModel{1, true}, {2, false}, {.recomputes = true}}) {
      const auto [plain, model, sharded] = make_twins(
          world, [&] { return make_cut(kind); },
          [&](ShardOptions& options) { options.mesh(Mesh(world, {{"tensor"}})); });
      for (const TestModel* each : {&plain, &model}) {
        at::Tensor input;
        const at::Tensor loss =
            each->loss({.cut = [&](const at::Tensor& x) { return input = x.requires_grad_(); }});
        torch::autograd::grad({loss}, {input}, {}, true, /*create_graph=*/true)[0]
            .square()
            .sum()
            .backward();
      }
      for (const char* name : {"first.weight", "wide.weight", "second.weight"})
        EXPECT_TRUE(is_close(sharded.full_gradient(model.parameter(name)),
                             plain.parameter(name).grad(), 1e-12))
            << name;
    }
  });
}

TEST(Cuts, StepsLeaveNoTensorBehind) {
  on_ranks(4, [](const World& world) {
    const auto [plain, model, sharded] = make_twins(
        world, [] { return make_encoder_decoder(true); },
        [&](ShardOptions& options) { options.mesh(Mesh(world, {{"context", 2}, {"tensor", 2}})); });
    std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> memories;
    const auto cut = [&](const at::Tensor& x) {
      at::Tensor tokens = sharded.cut_tokens(x, 1);
      memories.push_back(internal::CutTensor::of(tokens)->part.storage().getWeakStorageImpl());
      return tokens;
    };
    model.loss({.cut = cut}).backward();
    for (const auto& memory : memories) EXPECT_TRUE(memory.expired());
  });
}

}  // namespace
}  // namespace lockstep::testing
