// Calls that change gradients or weights, against their unsharded counterparts.

#include <torch/nn/utils/clip_grad.h>
#include <torch/utils.h>
#include <cmath>

#include <ATen/ops/_foreach_add.h>
#include <ATen/ops/_foreach_lerp.h>
#include <ATen/ops/_foreach_sin.h>
#include "lockstep/collectives/init.h"
#include "lockstep/collectives/world_access.h"
#include "lockstep/lockstep.h"
#include "lockstep/tests/support/ranks.h"
#include "lockstep/tests/support/scenario.h"
#include "lockstep/tests/support/scratch.h"

namespace lockstep::testing {
namespace {

using Configure = std::function<void(ShardOptions&)>;

class Editing : public ScratchTest {
 protected:
  std::vector<Configure> layouts(const World& world) const {
    return {{},
            [](ShardOptions& options) { options.strategy(Strategy::kDdp); },
            [&world](ShardOptions& options) {
              options.mesh(Mesh(world, {{"replicate", 2}, {"shard"}})).offload(CPUOffloadPolicy());
            },
            [this](ShardOptions& options) {
              options.offload(NVMeOffloadPolicy(folder_).host_budget_bytes(1 << 20));
            }};
  }

  // Rank 0 has joined, and the others have a batch each.
  void expect_same_step(const std::function<void(const Twins&)>& edit_reference,
                        const std::function<void(const Twins&)>& edit) const {
    on_ranks(4, [&](const World& world) {
      for (const Configure& layout : layouts(world)) {
        const Twins twins = make_twins(world, make_odd_shapes, layout);
        Optimizer optimizer = make_optimizer(OptimizerKind::kSgd, twins.sharded);
        for (std::uint64_t rank = 1; rank < 4; ++rank) (twins.plain.loss({rank}) / 9).backward();
        edit_reference(twins);
        make_reference_optimizer(OptimizerKind::kSgd, twins.plain)->step();
        Join join(world);
        if (world.rank() > 0) {
          twins.sharded.backward(twins.model.loss({static_cast<std::uint64_t>(world.rank())}), 3);
          edit(twins);
          optimizer.step();
        }
        join.finish();
        expect_same_weights(twins.model, twins.plain);
      }
    });
  }
};

std::vector<at::Tensor> detached(const TestModel& model) {
  std::vector<at::Tensor> parameters;
  for (const at::Tensor& each : model.parameters()) parameters.push_back(each.detach());
  return parameters;
}

std::vector<at::Tensor> with_elements(const TestModel& model) {
  std::vector<at::Tensor> parameters = model.parameters();
  std::erase_if(parameters, [](const at::Tensor& each) { return each.numel() == 0; });
  return parameters;
}

TEST_F(Editing, ClipsByOtherNormsAndByValue) {
  const std::vector<std::pair<double, double>> clips{{0.9, 1}, {0.1, 3}, {0.05, INFINITY}};
  std::vector<double> norms;
  expect_same_step(
      [&](const Twins& twins) {
        norms.clear();
        for (const auto& [limit, type] : clips)
          norms.push_back(
              torch::nn::utils::clip_grad_norm_(with_elements(twins.plain), limit, type));
        torch::nn::utils::clip_grad_value_(twins.plain.parameters(), 0.01);
      },
      [&](const Twins& twins) {
        for (std::size_t i = 0; i < clips.size(); ++i) {
          EXPECT_NEAR(twins.sharded.clip_grad_norm_(clips[i].first, clips[i].second).item<double>(),
                      norms[i], 1e-9);
        }
        twins.sharded.clip_grad_value_(0.01);
      });
}

TEST_F(Editing, AGradientIsEditedWholeAndAfterClipping) {
  const auto centre = [](at::Tensor& gradient) { gradient.sub_(gradient.mean() / 2); };
  expect_same_step(
      [&](const Twins& twins) {
        torch::nn::utils::clip_grad_norm_(twins.plain.parameters(), 0.1);
        for (const at::Tensor& each : with_elements(twins.plain)) centre(each.mutable_grad());
      },
      [&](const Twins& twins) {
        twins.sharded.clip_grad_norm_(0.1);
        for (const at::Tensor& each : twins.model.parameters())
          twins.sharded.edit_gradient(each, centre);
      });
}

TEST_F(Editing, TheRefusalsNameTheCalls) {
  on_ranks(1, [](const World& world) {
    const Twins twins = make_twins(world, [] { return make_mlp(); });
    const at::Tensor weight = twins.model.parameter("0.weight");
    twins.model.loss({}).backward();
    EXPECT_THAT([&] { torch::nn::utils::clip_grad_value_(weight, 1); }, throws("clip_grad_value_"));
    EXPECT_THAT([&] { weight.grad().mul_(2); }, throws("edit_gradient"));
    EXPECT_THAT([&] { twins.sharded.clip_grad_norm_(1, 0); }, throws("positive norm_type"));
    EXPECT_THAT(
        [&] {
          twins.sharded.edit_gradient(weight, [](at::Tensor& gradient) { gradient = gradient[0]; });
        },
        throws("of shape [8, 8]"));
  });
}

TEST_F(Editing, AMovingAverageIsOneCallBetweenAnyLayouts) {
  on_ranks(4, [&](const World& world) {
    for (const Configure& from : layouts(world)) {
      for (const Configure& to : layouts(world)) {
        const Twins online = make_twins(world, make_odd_shapes, from);
        const Twins average = make_twins(world, make_odd_shapes, to);
        for (const TestModel& model : {online.model, online.plain})
          at::_foreach_sin_(detached(model));
        at::_foreach_lerp_(detached(average.plain), detached(online.plain), 0.25);
        Join join(world);
        if (world.rank() == 1) average.sharded.lerp_(online.sharded, 0.25);
        join.finish();
        expect_same_weights(average.model, average.plain);
      }
    }
  });
}

// Were data to move, it would fail.
class SilentTransport final : public internal::Transport {
 public:
  SilentTransport(std::unique_ptr<Transport> inner, const bool& is_silent)
      : Transport(inner->rank(), inner->size()), inner_(std::move(inner)), is_silent_(is_silent) {}

  void all_gather(internal::Stream stream, const at::Tensor& whole) override {
    used().all_gather(stream, whole);
  }
  void reduce_scatter(internal::Stream stream, const at::Tensor& whole, ReduceOp op) override {
    used().reduce_scatter(stream, whole, op);
  }
  void all_reduce(internal::Stream stream, const at::Tensor& tensor, ReduceOp op) override {
    used().all_reduce(stream, tensor, op);
  }
  void broadcast(internal::Stream stream, const at::Tensor& tensor, int root) override {
    used().broadcast(stream, tensor, root);
  }
  void all_to_all(internal::Stream stream, const std::vector<at::Tensor>& incoming,
                  const std::vector<at::Tensor>& outgoing) override {
    used().all_to_all(stream, incoming, outgoing);
  }
  void abort() override { inner_->abort(); }

 private:
  Transport& used() {
    EXPECT_FALSE(is_silent_);
    return *inner_;
  }

  std::unique_ptr<Transport> inner_;
  const bool& is_silent_;
};

TEST_F(Editing, BetweenModelsShardedAlikeItTakesOneRoundAndMovesNothing) {
  expect_success(launch_ranks({3}, [](int /*rank*/) {
    bool is_silent = false;
    const World world = internal::init(test_options(), [&](internal::Runtime::Backend& backend) {
      backend.transport =
          std::make_unique<SilentTransport>(std::move(backend.transport), is_silent);
    });
    const auto in_bf16 = [](ShardOptions& options) {
      options.mixed_precision(MixedPrecisionPolicy().param_dtype(at::kBFloat16));
    };
    const Twins online = make_twins(world, [] { return make_mlp(5, 24); }, in_bf16);
    const Twins average = make_twins(world, [] { return make_mlp(5, 24); }, in_bf16);
    for (const TestModel& model : {online.model, online.plain})
      at::_foreach_add_(detached(model), 1);
    internal::Runtime& runtime = internal::WorldAccess::runtime(world);
    runtime.streams().drain();
    const std::int64_t rounds = runtime.channel().folds();
    is_silent = true;
    average.sharded.lerp_(online.sharded, 0.001);
    runtime.streams().drain();
    is_silent = false;
    EXPECT_EQ(runtime.channel().folds(), rounds + 1);
    at::_foreach_lerp_(detached(average.plain), detached(online.plain), 0.001);
    expect_same_weights(average.model, average.plain);
    EXPECT_THAT([&] { average.sharded.lerp_(make_twins(world, make_odd_shapes).sharded, 1); },
                throws("lerp_ needs a model with"));
  }));
}

}  // namespace
}  // namespace lockstep::testing
