#include <torch/nn/modules/linear.h>
#include <torch/utils.h>
#include <cstdlib>
#include <limits>

#include "lockstep/kernels/fp8_kernels.h"
#include "lockstep/lockstep.h"
#include "lockstep/tests/support/ranks.h"
#include "lockstep/tests/support/scenario.h"
#include "lockstep/tests/support/scratch.h"

namespace lockstep::testing {
namespace {

namespace kernels = internal::kernels;
using Change = std::function<void(ShardOptions&)>;

// With libtorch's own conversion, on the CPU.
void expect_cast(const kernels::Fp8Matrix& actual, const at::Tensor& matrix,
                 kernels::Fp8Format format) {
  const at::Tensor values = matrix.cpu().to(at::kFloat);
  const double most = format.is_e5m2 ? 57344 : 448;
  const at::Tensor largest = format.is_per_row ? values.abs().amax(1, true) : values.abs().max();
  at::Tensor scales = at::full_like(largest, most, at::kDouble)
                          .div(largest.to(at::kDouble).clamp_min(1e-12))
                          .to(at::kFloat);
  if (format.is_per_row) scales = scales.log2().floor().exp2();
  const at::Tensor expected = (values * scales).clamp(-most, most).to(actual.values.scalar_type());
  const at::Tensor codes = actual.values.view(at::kByte).cpu();
  EXPECT_TRUE(codes.slice(1, 0, values.size(1)).equal(expected.view(at::kByte)));
  EXPECT_FALSE(codes.slice(1, values.size(1)).any().item<bool>());
  EXPECT_TRUE(is_close(actual.inverse_scales, scales.reciprocal()));
}

TEST(Fp8Kernels, CastAndTransposeAsLibtorchWould) {
  on_ranks(1, [](const World& world) {
    for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16}) {
      for (const auto& [rows, columns] : {std::pair(1, 16), {37, 80}, {470, 144}}) {
        const at::Tensor matrix =
            random_values({rows, columns}, rows).pow(9).to(world.device(), dtype);
        for (const kernels::Fp8Format format :
             {kernels::Fp8Format{}, {.is_e5m2 = true}, {.is_per_row = true}}) {
          SCOPED_TRACE(c10::str(dtype, " ", rows, " ", format.is_e5m2, format.is_per_row));
          const kernels::Fp8Casts both = kernels::cast_to_fp8(matrix, format, true, true);
          expect_cast(both.plain, matrix, format);
          expect_cast(both.transposed, matrix.t(), format);
          if (rows == 37)
            expect_cast(kernels::cast_to_fp8(matrix, format, false, true).transposed, matrix.t(),
                        format);
        }
      }
    }
  });
}

// Two blocks with the layers "0" and "1", and a head whose size does not suit FP8.
TestModel make_blocks(bool recomputes = false) {
  const auto net = std::make_shared<torch::nn::Module>();
  PipelinePlan plan;
  std::vector<std::function<at::Tensor(const at::Tensor&)>> blocks;
  for (const char* name : {"a", "b"}) {
    const auto block = net->register_module(name, std::make_shared<torch::nn::Module>());
    const auto run = [up = block->register_module("0", torch::nn::Linear(32, 64)),
                      down = block->register_module("1", torch::nn::Linear(64, 32))](
                         const at::Tensor& x) { return x + down->forward(up->forward(x).tanh()); };
    plan.layer({name}, blocks.emplace_back([run, recomputes](const at::Tensor& x) {
      return recomputes ? recompute(run, x) : run(x);
    }));
  }
  const auto loss = [head = net->register_module("head", torch::nn::Linear(32, 3))](
                        const PipelinePlan::Tensors& in, const MicroBatch& /*batch*/) {
    return head->forward(in[0]).to(at::kFloat).sin().sum();
  };
  const auto micro_batch = [first = net->parameters().front()](const Batch& batch) {
    return MicroBatch{
        {batch.cut(random_values({batch.items, 6, 32}, batch.seed).to(first.device(), at::kFloat))},
        {},
        1};
  };
  const auto whole_loss = [=](const Batch& batch) {
    return loss({blocks[1](blocks[0](micro_batch(batch).data[0]))}, {});
  };
  return {net, whole_loss,
          ShardOptions().units_named("[ab]").tensor_parallel(
              TensorParallelPlan().columns("?.0").rows("?.1")),
          plan.loss({"head"}, loss), micro_batch};
}

Twins in_fp8(const World& world, const Change& change = {}, bool recomputes = false,
             at::ScalarType dtype = at::kBFloat16) {
  std::optional<PipelinePlan> layers;
  const auto factory = [&] {
    TestModel made = make_blocks(recomputes);
    layers = made.layers;
    return made;
  };
  return make_twins(world, factory, [&](ShardOptions& options) {
    options.mixed_precision(MixedPrecisionPolicy().param_dtype(dtype).fp8(Fp8Options()))
        .pipeline(layers->schedule(PipelineSchedule::kZeroBubble));
    if (change) change(options);
  });
}

at::Tensor all_gradients(const ShardedModel& sharded) {
  return at::cat(c10::fmap(sharded.parameters(), [&](const at::Tensor& each) {
    return sharded.full_gradient(each).flatten();
  }));
}

class Fp8 : public ScratchTest {};

TEST_F(Fp8, GathersHalfTheBytesAndTrainsAsWithoutGathersWhileRanksAreUneven) {
  on_ranks(4, [&](const World& world) {
    const auto train = [&](const Change& change, bool recomputes = false) {
      const Twins twins = in_fp8(world, change, recomputes);
      Optimizer optimizer = make_optimizer(OptimizerKind::kSgd, twins.sharded);
      Join join(world);
      // One rank at a time has a gradient, so that the order of the sums cannot matter.
      for (int step = 0; step < world.rank(); ++step) {
        if (step + 1 == world.rank())
          twins.sharded.backward(twins.model.loss({static_cast<std::uint64_t>(step)}), 9);
        optimizer.step();
      }
      join.finish();
      return at::cat(c10::fmap(twins.sharded.parameters(), [&](const at::Tensor& each) {
        return twins.sharded.full_parameter(each).flatten();
      }));
    };
    const at::Tensor expected =
        train([](ShardOptions& options) { options.strategy(Strategy::kDdp); });
    EXPECT_TRUE(is_close(train({}), expected));
    EXPECT_TRUE(is_close(
        train([](ShardOptions& options) { options.reshard_group_size(2); }, /*recomputes=*/true),
        expected));
    EXPECT_TRUE(
        is_close(train([&](ShardOptions& options) { options.offload(NVMeOffloadPolicy(folder_)); }),
                 expected));

    const auto [plain, model, sharded] = in_fp8(world);
    model.parameter("a.0.weight").sum();
    // The weights in a byte each, and the biases, with their padding, in two.
    EXPECT_EQ(sharded.stats().gather_traffic_bytes, (2 * 32 * 64) + (2 * 4 * 128));
    EXPECT_THAT(sharded.summary(), ::testing::HasSubstr("FP8"));
  });
}

TEST_F(Fp8, IsCloseToFloatWhenItIsCutOrSplit) {
  on_ranks(2, [](const World& world) {
    for (const char* axis : {"shard", "tensor", "context", "pipeline"}) {
      SCOPED_TRACE(axis);
      const auto [plain, model, sharded] = in_fp8(
          world, [&](ShardOptions& options) { options.mesh(Mesh(world, {{axis}})); }, false,
          at::kFloat);
      Pipeline(sharded).step({model.micro_batch(
          {.seed = 1, .cut = [&](const at::Tensor& x) { return sharded.cut_tokens(x, 1); }})});
      plain.loss({1}).backward();
      for (const char* name : {"a.0.weight", "a.1.weight", "b.0.weight", "b.1.weight"}) {
        const at::Tensor exact = plain.parameter(name).grad();
        const double error = (sharded.full_gradient(model.parameter(name)) - exact)
                                 .norm()
                                 .div(exact.norm())
                                 .item<double>();
        EXPECT_GT(error, 0.02) << name;
        EXPECT_LT(error, 0.15) << name;
      }
    }
  });
}

TEST_F(Fp8, DoesNotRoundCopiesOfAWeight) {
  on_ranks(2, [](const World& world) {
    const auto [plain, model, sharded] = in_fp8(world, {}, false, at::kFloat);
    const at::Tensor weight = model.parameter("a.0.weight").detach();
    const at::Tensor expected = plain.parameter("a.0.weight").detach();
    EXPECT_TRUE(is_close(weight.clone(), expected));
    EXPECT_TRUE(is_close(at::zeros_like(expected).lerp_(weight, 1), expected));
  });
}

TEST_F(Fp8, KeepsWhatIsNotFinite) {
  on_ranks(2, [](const World& world) {
    const auto [plain, model, sharded] = in_fp8(world);
    (model.loss({1}) * std::numeric_limits<double>::infinity()).backward();
    EXPECT_FALSE(all_gradients(sharded).isfinite().any().item<bool>());
    const torch::NoGradGuard no_grad;
    model.parameter("b.1.weight")[31][63].fill_(std::numeric_limits<double>::quiet_NaN());
    EXPECT_TRUE(model.loss({1}).isnan().item<bool>());
  });
}

TEST_F(Fp8, IsRefusedByNameWhereItCannotBe) {
  on_ranks(1, [](const World& world) {
    const auto only = [](const char* layer) {
      return [layer](ShardOptions& options) {
        options.mixed_precision().fp8(
            Fp8Options().filter([layer](const std::string& path) { return path == layer; }));
      };
    };
    EXPECT_NO_THROW(in_fp8(world, only("b.1")));
    EXPECT_THAT([&] { in_fp8(world, only("head")); }, throws("takes no layer"));
    EXPECT_THAT([&] { in_fp8(world, {}, false, at::kDouble); }, throws("'a.0.weight' is Double"));
    if (world.device_name() != "stand-in GPU") return;
    setenv("LOCKSTEP_STAND_IN_AMPERE", "1", /*replace=*/1);
    EXPECT_THAT([&] { in_fp8(world); }, throws("8.9 or more, and the stand-in GPU has 8.0"));
  });
}

}  // namespace
}  // namespace lockstep::testing
