#include <torch/optim/adamw.h>

#include "lockstep/collectives/init.h"
#include "lockstep/fsdp/engine/engine.h"
#include "lockstep/fsdp/model_access.h"
#include "lockstep/tests/checkpoint/run.h"
#include "lockstep/tests/support/scratch.h"

namespace lockstep::testing {
namespace {

namespace fs = std::filesystem;
using Configure = std::function<void(ShardOptions&)>;

constexpr std::int64_t kBudget = 1 << 20;

// No weight is a multiple of 4 KiB, and each is larger than a staging slot.
TestModel wide() { return make_mlp(2, 301); }

enum class Mode : std::uint8_t { kCpu, kCpuState, kNvme, kNvmeState };

class Offloaded : public ScratchTest, public ::testing::WithParamInterface<Mode> {
 protected:
  Configure offload(const Configure& more = [](ShardOptions&) {}) const {
    return [this, more](ShardOptions& options) {
      const Mode mode = GetParam();
      if (mode == Mode::kCpu || mode == Mode::kCpuState) {
        options.offload(CPUOffloadPolicy().optimizer_only(mode == Mode::kCpuState));
      } else {
        options.offload(NVMeOffloadPolicy(folder_ / "swap")
                            .shards_in_host_memory(mode == Mode::kNvmeState)
                            .host_budget_bytes(kBudget));
      }
      more(options);
    };
  }
};

std::string name_of(const ::testing::TestParamInfo<Mode>& info) {
  return std::array{"Cpu", "CpuState", "Nvme", "NvmeState"}[info.index];
}

INSTANTIATE_TEST_SUITE_P(, Offloaded,
                         ::testing::Values(Mode::kCpu, Mode::kCpuState, Mode::kNvme,
                                           Mode::kNvmeState),
                         name_of);

TEST_P(Offloaded, OneFourThenTwoBackwardsWithClippingAndAJoin) {
  Epoch epoch(2);
  for (const int backwards : {1, 4, 2}) {
    const Epoch step = make_epoch({1, 1}, backwards, backwards);
    epoch[1].push_back(step[1][0]);
    if (backwards != 2) epoch[0].push_back(step[0][0]);
  }
  on_ranks(2, [&](const World& world) {
    for (const auto optimizer : {OptimizerKind::kSgd, OptimizerKind::kAdamW}) {
      for (const bool last_only : {false, true}) {
        expect_parity(world, {.model = wide,
                              .epochs = {epoch},
                              .optimizer = optimizer,
                              .clip = 0.5,
                              .sync_last_only = last_only,
                              .configure = offload()});
      }
    }
  });
}

TEST_P(Offloaded, EveryStockOptimizer) {
  on_ranks(3, [&](const World& world) {
    for (const auto optimizer : {OptimizerKind::kMomentum, OptimizerKind::kAdam,
                                 OptimizerKind::kRmsprop, OptimizerKind::kAdagrad}) {
      for (const auto model : {wide, make_odd_shapes}) {
        expect_parity(world, {.model = model,
                              .epochs = {make_epoch({3, 1, 2})},
                              .optimizer = optimizer,
                              .configure = offload()});
      }
    }
  });
}

TEST_P(Offloaded, EveryStrategyAndPrecision) {
  on_ranks(4, [&](const World& world) {
    Scenario scenario{.model = [] { return make_residual(/*recompute=*/true); },
                      .epochs = {make_epoch({3, 1, 2, 0}, 2)},
                      .optimizer = OptimizerKind::kAdamW,
                      .clip = 1};
    for (const Strategy strategy : {Strategy::kZero2, Strategy::kZero1, Strategy::kDdp}) {
      scenario.configure = offload([=](ShardOptions& options) { options.strategy(strategy); });
      expect_parity(world, scenario);
    }
    scenario.configure = offload([](ShardOptions& options) { options.reshard_group_size(2); });
    expect_parity(world, scenario);
    scenario.configure = offload();
    scenario.replicas = 2;
    scenario.all_reduce_last_only = true;
    expect_parity(world, scenario);
    scenario.optimizer = OptimizerKind::kSgd;
    for (const at::ScalarType dtype : {at::kBFloat16, at::kHalf}) {
      scenario.compute_dtype = dtype;
      expect_parity(world, scenario);
    }
  });
}

// Each is done to an offloaded model and to one that is not.
TEST_P(Offloaded, WritesPartialClearsScaledSumsAndSkippedSteps) {
  on_ranks(2, [&](const World& world) {
    std::vector<at::Tensor> results[2];
    for (const bool offloaded : {false, true}) {
      const auto [plain, model, sharded] =
          make_twins(world, wide, offloaded ? offload() : Configure());
      AdamW optimizer(sharded, torch::optim::AdamWOptions(0.01).eps(1e-6).amsgrad(true));
      Optimizer of_bias =
          make_optimizer(OptimizerKind::kSgd, sharded, {{model.parameter("0.bias")}});
      model.parameter("1.weight").detach().slice(0, 100, 200).mul_(0.5);
      for (const double poison : {1.0, double{INFINITY}, 1.0}) {
        model.loss({1}).backward();
        sharded.clip_grad_norm_(0.1);
        of_bias.zero_grad();
        (model.loss({2}) * poison).backward();
        if (poison == 1)
          results[offloaded].push_back(sharded.full_gradient(model.parameter("0.weight")));
        sharded.clip_grad_norm_(5);
        optimizer.step();
      }
      for (const at::Tensor& each : sharded.parameters())
        results[offloaded].push_back(sharded.full_parameter(each));
    }
    for (std::size_t i = 0; i < results[0].size(); ++i) {
      EXPECT_TRUE(is_close(results[1][i], results[0][i], 1e-9)) << i;
    }
  });
}

TEST_P(Offloaded, SavesAndResumesWithoutItsSwapFolder) {
  for (const auto kind : {OptimizerKind::kAdamW, OptimizerKind::kMomentum}) {
    clear();
    once_on_ranks(2, [&](const World& world) {
      TrainingRun run(world, wide, kind, offload());
      run.train_to(2);
      run.checkpointer.save(folder_ / "first");
    });
    fs::remove_all(folder_ / "swap");
    once_on_ranks(3, [&](const World& world) {
      TrainingRun run(world, wide, kind, offload());
      run.train_to(1);
      run.checkpointer.load(folder_ / "first");
      run.train_to(3);
      run.checkpointer.save(folder_ / "second", SaveOptions().background(true));
      run.train_to(4);
      run.expect_reference();
      run.checkpointer.wait();

      TrainingRun in_memory(world, wide, kind);
      in_memory.checkpointer.load(folder_ / "second");
      in_memory.train_to(4);
      in_memory.expect_reference();
      EXPECT_LE(run.twins.sharded.stats().staging_bytes, kBudget);
    });
  }
}

TEST_P(Offloaded, StateThatWasNeverMadeResumesInMemory) {
  once_on_ranks(2, [&](const World& world) {
    TrainingRun(world, wide, OptimizerKind::kAdagrad, offload())
        .checkpointer.save(folder_ / "saved");
    TrainingRun in_memory(world, wide, OptimizerKind::kAdagrad);
    in_memory.checkpointer.load(folder_ / "saved");
    in_memory.train_to(2);
    in_memory.expect_reference();
  });
}

TEST_P(Offloaded, AnUnknownOptimizerIsNotSteppedInParts) {
  struct Counting : torch::optim::AdamW {
    using AdamW::AdamW;
  };
  once_on_ranks(1, [&](const World& world) {
    const Twins twins = make_twins(world, wide, offload());
    const auto wrap = [&] {
      Optimizer::wrap<Counting>(twins.sharded, torch::optim::AdamWOptions(),
                                UpdateScope::kElementwise);
    };
    EXPECT_EQ(::testing::Value(wrap, throws("a part of the model at a time")),
              GetParam() != Mode::kCpu);
  });
}

// NCCL takes only the device's memory. A CPU can show that it is given no offloaded memory, and
// that clipping asks for no second transport.
class DeviceOnlyTransport final : public internal::Transport {
 public:
  DeviceOnlyTransport(std::unique_ptr<Transport> inner, const std::vector<at::Tensor>& offloaded)
      : Transport(inner->rank(), inner->size()), inner_(std::move(inner)), offloaded_(offloaded) {}

  void all_gather(internal::Stream stream, const at::Tensor& whole) override {
    inner_->all_gather(stream, checked(whole));
  }
  void reduce_scatter(internal::Stream stream, const at::Tensor& whole, ReduceOp op) override {
    inner_->reduce_scatter(stream, checked(whole), op);
  }
  void all_reduce(internal::Stream stream, const at::Tensor& tensor, ReduceOp op) override {
    inner_->all_reduce(stream, checked(tensor), op);
  }
  void broadcast(internal::Stream stream, const at::Tensor& tensor, int root) override {
    inner_->broadcast(stream, checked(tensor), root);
  }
  void all_to_all(internal::Stream stream, const std::vector<at::Tensor>& incoming,
                  const std::vector<at::Tensor>& outgoing) override {
    for (const at::Tensor& tensor : outgoing) checked(tensor);
    inner_->all_to_all(stream, incoming, outgoing);
  }
  void abort() override { inner_->abort(); }

 private:
  at::Tensor checked(const at::Tensor& tensor) const {
    for (const at::Tensor& host : offloaded_) EXPECT_FALSE(tensor.is_alias_of(host));
    return tensor;
  }

  std::unique_ptr<Transport> inner_;
  const std::vector<at::Tensor>& offloaded_;
};

using CpuOffload = ScratchTest;

TEST_F(CpuOffload, GivesTheTransportNoHostMemory) {
  expect_success(launch({.ranks = 2}, [&](int /*rank*/) {
    std::vector<at::Tensor> offloaded;
    const World world = internal::init(InitOptions().device_type(c10::kCPU), [&](auto& backend) {
      backend.transport =
          std::make_unique<DeviceOnlyTransport>(std::move(backend.transport), offloaded);
      backend.make_transport = [make = backend.make_transport](const std::vector<int>& ranks,
                                                               const std::string& purpose) {
        EXPECT_EQ(ranks.size(), 1);
        return make(ranks, purpose);
      };
    });
    TrainingRun run(world, wide, OptimizerKind::kAdamW,
                    [](ShardOptions& options) { options.offload(CPUOffloadPolicy()); });
    internal::Engine& engine = *internal::ModelAccess::engine(run.twins.sharded);
    run.twins.model.loss({}).backward();
    const std::vector<int> all = internal::all_indices(engine.layout().parameter_count());
    engine.step({.active = {}, .is_tally_complete = false}, all,
                {.rounds = false, .changes_all = false}, [&](auto gradients) {
                  for (const internal::Gradient& gradient : gradients) {
                    offloaded.push_back(gradient.sum.memory());
                    offloaded.push_back(engine.layout().shard_of(gradient.parameter).memory());
                  }
                });
    EXPECT_EQ(offloaded.size(), 8);
    run.twins.model.loss({}).backward();
    EXPECT_GT(run.twins.sharded.clip_grad_norm_(0.1).item<double>(), 0.1);
    run.optimizer.step();
    run.checkpointer.save(folder_ / "saved");
  }));
}

}  // namespace
}  // namespace lockstep::testing
