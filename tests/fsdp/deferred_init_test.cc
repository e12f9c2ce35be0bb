// An unchanged constructor gives the same weights when it is deferred, without holding them all.

#include <c10/core/CPUAllocator.h>
#include <torch/nn.h>
#include <torch/utils.h>

#include <atomic>
#include <cstdlib>

#include "lockstep/examples/transformer/model/gpt2.h"
#include "lockstep/lockstep.h"
#include "lockstep/tests/support/ranks.h"
#include "lockstep/tests/support/scenario.h"

namespace lockstep::testing {
namespace {

namespace nn = torch::nn;

constexpr std::int64_t kWide = 128;

// Every way of initialising that comes to mind.
struct Varied : nn::Module {
  Varied() {
    const auto embed =
        register_module("embed", nn::Embedding(nn::EmbeddingOptions(200, kWide).padding_idx(3)));
    register_module("head", std::make_shared<nn::Module>())
        ->register_parameter("weight", embed->weight);
    register_module("gru", nn::GRU(kWide, kWide));
    register_module("encoder",
                    nn::TransformerEncoder(nn::TransformerEncoderOptions(
                        nn::TransformerEncoderLayerOptions(kWide, 2).dim_feedforward(kWide), 2)));
    const at::Tensor position = register_parameter("position", torch::randn({kWide, kWide}) * 0.02);
    register_parameter("copy", position.detach().t().clone() + torch::rand({kWide}));
    nn::init::orthogonal_(register_parameter("orthogonal", torch::empty({kWide, kWide})));
    nn::init::normal_(position, 0, 0.5);  // After `copy` was made from it.
    const at::Tensor rows = register_parameter("rows", torch::empty({100, kWide}));
    for (std::int64_t row = 0; row < rows.size(0); ++row) nn::init::uniform_(rows[row]);

    const at::Tensor table = torch::zeros({kWide * kWide});
    auto cells = table.accessor<float, 1>();
    register_parameter("listed", torch::tensor(std::vector<float>(kWide * kWide, 0.25F)));
    cells[77] = 7;
    register_parameter("table", table);

    register_buffer("rope",
                    torch::outer(torch::arange(512.0), torch::arange(64.0).mul(-0.1).exp()).cos());
    unregistered = torch::rand({kWide, kWide});
    to(at::kDouble);
  }

  at::Tensor unregistered;
};

void check_varied(const World& world, int replicas) {
  torch::manual_seed(4);
  const Varied plain;
  const at::Tensor next_random = torch::rand({3});
  torch::manual_seed(4);
  const auto model = deferred_init([] { return std::make_shared<Varied>(); });
  EXPECT_THAT([&] { model->named_parameters()["position"].sum(); }, throws("deferred_init"));
  const ShardedModel sharded = fully_shard(
      *model, world,
      ShardOptions().units_named("*").mesh(Mesh(world, {{"replicate", replicas}, {"shard"}})));

  EXPECT_TRUE(is_close(torch::rand({3}), next_random));
  EXPECT_EQ(sharded.parameters().size(), plain.parameters().size() - 1);
  for (const auto& expected : plain.named_parameters()) {
    EXPECT_TRUE(is_close(model->named_parameters()[expected.key()], *expected)) << expected.key();
  }
  EXPECT_TRUE(is_close(model->buffers()[0], plain.buffers()[0]));
  EXPECT_TRUE(is_close(model->unregistered, plain.unregistered));

  // Still tied after a load.
  const auto named = model->named_parameters();
  named["embed.weight"].detach().copy_(torch::full({200, kWide}, 3));
  EXPECT_EQ(named["head.weight"][9][9].item<double>(), 3);
}

TEST(DeferredInit, GivesPlainConstructionsTensorsAtAnyWorldSize) {
  for (const int ranks : {1, 2, 3})
    on_ranks(ranks, [](const World& world) { check_varied(world, 1); });
  on_ranks(4, [](const World& world) { check_varied(world, 2); });
}

class CountingAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(std::size_t bytes) override {
    auto* header = static_cast<std::int64_t*>(
        std::aligned_alloc(kHeader, (bytes + (2 * kHeader)) / kHeader * kHeader));
    *header = static_cast<std::int64_t>(bytes);
    peak = std::max<std::int64_t>(peak, live += *header);
    void* data = header + (kHeader / sizeof(*header));
    return {data, data, &release, c10::kCPU};
  }
  c10::DeleterFnPtr raw_deleter() const override { return &release; }
  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  static inline std::atomic<std::int64_t> live;
  static inline std::atomic<std::int64_t> peak;

 private:
  static constexpr std::size_t kHeader = 64;

  static void release(void* data) {
    std::int64_t* header = static_cast<std::int64_t*>(data) - (kHeader / sizeof(std::int64_t));
    live -= *header;
    std::free(header);
  }
};

TEST(DeferredInit, NeverHoldsMoreThanAFewTensors) {
  on_ranks(2, [](const World& world) {
    static CountingAllocator counting;
    c10::SetCPUAllocator(&counting, 1);
    constexpr std::int64_t kLargestBytes = 4 * 256 * 256 * 4;
    transformer::Gpt2 model = deferred_init([] {
      return transformer::Gpt2(transformer::Gpt2Config{
          .vocab_size = 300, .n_positions = 64, .n_embd = 256, .n_layer = 12, .n_head = 4});
    });
    // Shards are not allocated through libtorch, so this counts only whole tensors and recipes.
    const ShardedModel sharded =
        fully_shard(*model, world, ShardOptions().units<transformer::Gpt2BlockImpl>());
    EXPECT_GT(sharded.stats().parameter_bytes, 18 * kLargestBytes);
    EXPECT_GE(CountingAllocator::peak, kLargestBytes);
    EXPECT_LE(CountingAllocator::peak, 5 * kLargestBytes);
  });
}

TEST(DeferredInit, TrainsLikeTheReference) {
  const auto factory = [](const World& world) -> ModelFactory {
    // The reference is built first, and plainly.
    return [&world, calls = 0]() mutable {
      TestModel model;
      const auto build = [&] { return (model = make_mlp(3, kWide)).module; };
      if (calls++ == 0) {
        build()->to(world.device());
      } else {
        deferred_init(build);
      }
      return model;
    };
  };
  on_ranks(2, [&](const World& world) {
    expect_parity(world, {.model = factory(world), .epochs = {make_epoch({3, 2})}});
  });
}

TEST(DeferredInit, AConstructorThatThrowsLeavesNothingBehind) {
  on_ranks(1, [](const World& /*world*/) {
    EXPECT_THAT([] { deferred_init([]() -> nn::Linear { throw Error("bad config"); }); },
                throws("bad config"));
    const nn::Linear first(kWide, kWide);
    const nn::Linear second(kWide, kWide);
    EXPECT_NE(first->weight.data_ptr(), second->weight.data_ptr());
  });
}

}  // namespace
}  // namespace lockstep::testing
