// What each rank builds, draws and opens on the way to its first step.

#include <torch/library.h>
#include <torch/nn.h>
#include <torch/utils.h>
#include <atomic>

#include <sys/resource.h>
#include <iostream>
#include "lockstep/lockstep.h"
#include "lockstep/offload/io/file.h"
#include "lockstep/tests/checkpoint/run.h"
#include "lockstep/tests/support/scratch.h"

namespace lockstep::testing {
namespace {

namespace nn = torch::nn;

// Elements that this process has drawn through the operator below.
std::atomic<std::int64_t> drawn = 0;

at::Tensor counted_uniform(const at::Tensor& like) {
  drawn += like.numel();
  return at::rand_like(like);
}

TORCH_LIBRARY(start_up_test, library) {
  library.def("uniform(Tensor like) -> Tensor",
              torch::dispatch(c10::DispatchKey::CPU, counted_uniform));
}

struct Layers : nn::Module {
  explicit Layers(int count) {
    const auto uniform = c10::Dispatcher::singleton()
                             .findSchemaOrThrow("start_up_test::uniform", "")
                             .typed<at::Tensor(const at::Tensor&)>();
    for (int i = 0; i < count; ++i)
      register_parameter("p" + std::to_string(i), uniform.call(at::empty({100, 100})));
  }
};

TEST(StartUp, RanksShareTheBuildingAndGetRankZerosWeights) {
  on_ranks(4, [](const World& world) {
    torch::manual_seed(0);
    const Layers plain(8);
    torch::manual_seed(world.rank());
    const auto model = deferred_init([] { return std::make_shared<Layers>(8); });
    drawn = 0;
    const ShardedModel sharded = fully_shard(*model, world);
    EXPECT_EQ(drawn, 2 * 100 * 100);
    for (int i = 0; i < 8; ++i)
      EXPECT_TRUE(is_close(sharded.full_parameter(model->parameters()[i]), plain.parameters()[i]));
  });
}

// Its sizes leave every remainder that libtorch's generators treat in a way of their own.
struct Pretrained : nn::Module {
  explicit Pretrained(bool has_head) {
    register_module("embed", nn::Embedding(201, 67));
    register_module("linear", nn::Linear(128, 96));
    for (const at::ScalarType dtype : {at::kDouble, at::kBFloat16, at::kFloat}) {
      register_parameter(c10::str("normal", dtype), at::empty({33, 1001}, dtype).normal_(1, 2));
      register_parameter(c10::str("uniform", dtype), at::empty({624, 32}, dtype).uniform_());
    }
    register_parameter("factories", at::randn({101, 99}) * 0.02 + at::rand({101, 99}));
    if (!has_head) return;
    register_module("head", nn::Linear(96, 300))->to(at::kDouble);
    register_module("head_table", nn::Embedding(nn::EmbeddingOptions(201, 67).padding_idx(3)));
    register_parameter("head_scaled",
                       (at::randn({101, 99}) * 0.02).add_(at::rand({99})).to(at::kDouble));
    nn::init::orthogonal_(register_parameter("head_orthogonal", at::empty({100, 100})));
  }
};

class DeferredLoad : public ScratchTest {};

TEST_F(DeferredLoad, FillsWhatIsMissingAsTheSeedWould) {
  on_ranks(3, [&](const World& world) {
    torch::manual_seed(1);
    const Pretrained base(false);
    torch::manual_seed(1);
    Pretrained saved(false);
    Checkpointer checkpointer(world);
    checkpointer.add("model", fully_shard(saved, world));
    checkpointer.save(folder_ / "base");

    torch::manual_seed(2);
    const Pretrained plain(true);
    const at::Tensor next = at::randn({5});
    torch::manual_seed(2);
    const auto model = deferred_load([] { return std::make_shared<Pretrained>(true); });
    EXPECT_TRUE(is_close(at::randn({5}), next));

    const ShardedModel sharded = fully_shard(*model, world, ShardOptions().units_named("*"));
    const at::Tensor first = model->parameters().front();
    AdamW optimizer(sharded);
    Checkpointer early(world);
    early.add("model", sharded);
    EXPECT_THAT([&] { first.sum(); }, throws("deferred_load"));
    EXPECT_THAT([&] { sharded.full_parameter(first); }, throws("deferred_load"));
    EXPECT_THAT([&] { optimizer.step(); }, throws("deferred_load"));
    EXPECT_THAT([&] { early.save(folder_ / "early"); }, throws("deferred_load"));

    load_weights(sharded, folder_ / "base", WeightOptions().strict(false));
    for (const auto& item : model->named_parameters()) {
      const at::Tensor expected =
          (item.key().starts_with("head") ? plain : base).named_parameters()[item.key()];
      EXPECT_TRUE(is_close(sharded.full_parameter(item.value()), expected)) << item.key();
    }
  });
}

std::int64_t peak_kib() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_maxrss;
}

TEST_F(DeferredLoad, RunsNoLargeRandomFill) {
  if (std::getenv("LOCKSTEP_TEST_SANITIZED") != nullptr) GTEST_SKIP() << "sanitizers touch memory";
  on_ranks(1, [&](const World& /*world*/) {
    // A fill would have to touch 256 MiB or 128.
    const auto factory = [] {
      nn::Embedding table(nn::EmbeddingOptions(1 << 16, 1 << 10).padding_idx(0));
      table->to(at::kBFloat16);
      table->register_parameter("scaled", at::randn({1 << 15, 1 << 10}) * 0.02);
      return table;
    };
    const std::int64_t before = peak_kib();
    deferred_load(factory);
    EXPECT_LT(peak_kib() - before, 64 << 10);
    deferred_init(factory);
    EXPECT_GT(peak_kib() - before, 192 << 10);
  });
}

class Loading : public ScratchTest {
 protected:
  // By all ranks together, in a load of what as many have saved.
  int files_opened(int ranks) {
    clear();
    const auto body = [&](const World& world) {
      TrainingRun run(world, [] { return make_mlp(32, 64); });
      run.checkpointer.add_per_rank(
          "mine", [&] { return std::to_string(world.rank()); },
          [&](const std::vector<std::string>& all) {
            EXPECT_EQ(all.back(), std::to_string(ranks - 1));
          });
      run.train_to(1);
      run.checkpointer.save(folder_ / "step");
      const at::Tensor opened = at::zeros({}, at::kInt);
      internal::set_io_fault(
          [&](internal::IoCall call, const std::filesystem::path&, std::size_t&) {
            if (call == internal::IoCall::kOpen) opened.add_(1);
            return 0;
          });
      run.checkpointer.load(folder_ / "step");
      internal::set_io_fault(nullptr);
      run.expect_reference();
      world.all_reduce(opened);
      if (world.rank() == 0) write_bytes(folder_ / "opened", std::to_string(opened.item<int>()));
    };
    expect_success(
        launch_world({ranks, std::chrono::seconds(240)}, body, {.mode = StreamMode::kPlain}));
    return std::stoi(read_bytes(folder_ / "opened"));
  }
};

TEST_F(Loading, OpensFilesInProportionToTheRanks) {
  if (test_device_type() == c10::kCUDA) GTEST_SKIP() << "it needs 16 ranks, and concerns no device";
  const int by_four = files_opened(4);
  const int by_sixteen = files_opened(16);
  std::cout << "4 ranks opened " << by_four << " files, and 16 opened " << by_sixteen << "\n";
  EXPECT_GT(by_four, 4);
  EXPECT_LE(by_sixteen, 5 * by_four);
}

}  // namespace
}  // namespace lockstep::testing
