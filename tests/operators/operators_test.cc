// Each fused operator against libtorch's plain ones in fp64, forward and backward.
#include <ATen/DeviceAccelerator.h>
#include <ATen/autocast_mode.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/utils.h>

#include <array>
#include <cmath>
#include <limits>

#include "lockstep/operators/fused.h"
#include "lockstep/tests/support/ranks.h"

namespace lockstep::testing {
namespace {

using Tensors = std::vector<at::Tensor>;
using Function = std::function<at::Tensor(const Tensors&)>;
using Options = LinearCrossEntropyOptions;

constexpr std::array kDtypes = {at::kDouble, at::kFloat, at::kBFloat16, at::kHalf};
constexpr double kInfinity = std::numeric_limits<double>::infinity();

class Operators : public ::testing::Test {
 protected:
  void SetUp() override { torch::manual_seed(1); }

  at::Tensor ones(at::IntArrayRef sizes) const { return at::ones(sizes, at::device(device_)); }
  at::Tensor zero_targets(at::IntArrayRef sizes) const { return ones(sizes).zero_().to(at::kLong); }

  // The error is relative to the largest value, in units of the dtype's epsilon.
  void expect_close(const at::Tensor& actual, const at::Tensor& expected, at::ScalarType dtype,
                    const std::string& what) const {
    double epsilon = dtype == at::kDouble ? 0x1p-52 * 64 : 0x1p-23 * float_roundings_;
    if (at::isReducedFloatingType(dtype)) epsilon = dtype == at::kHalf ? 0x1p-10 * 2 : 0x1p-7 * 2;
    const double largest = expected.numel() == 0 ? 0 : expected.abs().max().item<double>();
    EXPECT_TRUE(is_close(actual, expected, epsilon * std::max(largest, 1e-3))) << what;
  }

  // `plain` gets the same rounded inputs in fp64 on the CPU. The last `frozen` need no gradient.
  void expect_agreement(const Tensors& inputs, const Function& fused, const Function& plain,
                        std::size_t frozen = 0) const {
    for (const at::ScalarType dtype : kDtypes) {
      SCOPED_TRACE(dtype);
      Tensors ours;
      Tensors theirs;
      for (const at::Tensor& input : inputs) {
        const bool trains = ours.size() + frozen < inputs.size();
        ours.push_back(input.to(dtype).to(device_).clone().requires_grad_(trains));
        theirs.push_back(input.to(dtype).to(at::kDouble).clone().requires_grad_(trains));
      }
      const at::Tensor actual = fused(ours);
      const at::Tensor expected = plain(theirs);
      expect_close(actual, expected, dtype, "the result");
      const at::Tensor seed = at::randn(expected.sizes()).to(actual.dtype());
      // Twice, as a graph that is kept must give the same again.
      for (const bool keeps_graph : {true, false}) {
        actual.backward(seed.to(device_), keeps_graph);
        expected.backward(seed.to(at::kDouble), keeps_graph);
      }
      for (std::size_t i = 0; i + frozen < inputs.size(); ++i) {
        expect_close(ours[i].grad(), theirs[i].grad(), dtype, c10::str("gradient ", i));
      }
    }
  }

  // Of the input, the weight and, if there is one, the bias.
  void expect_loss_agreement(const Tensors& inputs, const at::Tensor& target,
                             const Options& options, std::size_t frozen = 0) const {
    const auto bias_in = [](const Tensors& in) { return in.size() > 2 ? in[2] : at::Tensor(); };
    expect_agreement(
        inputs,
        [&](const Tensors& in) {
          return linear_cross_entropy(in[0], in[1], target.to(device_),
                                      Options(options).bias(bias_in(in)));
        },
        [&](const Tensors& in) {
          at::Tensor logits = at::linear(in[0], in[1], bias_in(in));
          if (const auto cap = options.soft_cap()) logits = (logits / *cap).tanh() * *cap;
          const at::Tensor loss = at::cross_entropy_loss(
              logits.reshape({target.numel(), in[1].size(0)}), target.flatten(), {},
              options.reduction(), options.ignore_index());
          return loss.dim() == 0 ? loss : loss.view(target.sizes());
        },
        frozen);
  }

  c10::Device device_ = test_device_type();
  double float_roundings_ = 16;
};

TEST_F(Operators, RmsNorm) {
  for (const std::vector<std::int64_t>& sizes : std::vector<std::vector<std::int64_t>>{
           {2}, {1, 7}, {3, 5, 64}, {131, 203}, {0, 5}, {4, 0}}) {
    SCOPED_TRACE(c10::str(at::IntArrayRef(sizes)));
    for (const std::size_t frozen : {0, 1}) {
      expect_agreement(
          {at::randn(sizes) * 3, at::randn({sizes.back()})},
          [](const Tensors& in) { return lockstep::rms_norm(in[0], in[1], 0.1); },
          [](const Tensors& in) {
            return in[0] * (in[0].square().mean(-1, true) + 0.1).rsqrt() * in[1];
          },
          frozen);
    }
  }
}

TEST_F(Operators, RmsNormKeepsTheInputsDtypeAndTakesAnyStrides) {
  const at::Tensor input = at::randn({9, 4}).to(device_, at::kBFloat16).t();
  const at::Tensor weight = at::randn({18}).to(device_).slice(0, 0, 18, 2);
  const at::Tensor wide = input.to(at::kDouble);
  const at::Tensor result = lockstep::rms_norm(input, weight, 0);
  EXPECT_EQ(result.scalar_type(), at::kBFloat16);
  expect_close(result, wide * wide.square().mean(-1, true).rsqrt() * weight, at::kBFloat16, "");
}

TEST_F(Operators, Rope) {
  for (const std::array<std::int64_t, 4> sizes : {std::array<std::int64_t, 4>{1, 1, 1, 2},
                                                  {2, 5, 3, 6},
                                                  {3, 37, 5, 32},
                                                  {0, 3, 2, 4},
                                                  {2, 0, 2, 4},
                                                  {2, 3, 2, 0}}) {
    for (const bool is_by_row : {false, true}) {
      SCOPED_TRACE(c10::str(at::IntArrayRef(sizes), is_by_row ? ", by row" : ""));
      at::Tensor angles = at::randn({is_by_row ? sizes[0] : 1, sizes[1], sizes[3] / 2});
      if (!is_by_row) angles = angles[0];
      expect_agreement(
          {at::randn(sizes), angles.cos(), angles.sin()},
          [](const Tensors& in) { return rope(in[0], in[1], in[2]); },
          [](const Tensors& in) {
            const at::Tensor x = in[0].narrow(3, 0, in[1].size(-1));
            const at::Tensor y = in[0].narrow(3, x.size(3), x.size(3));
            const at::Tensor cos = in[1].unsqueeze(-2);
            const at::Tensor sin = in[2].unsqueeze(-2);
            return at::cat({(x * cos) - (y * sin), (y * cos) + (x * sin)}, 3);
          },
          /*frozen=*/2);
    }
  }
}

TEST_F(Operators, SwigluAndGeglu) {
  for (const std::vector<std::int64_t>& sizes :
       std::vector<std::vector<std::int64_t>>{{}, {1}, {3, 7}, {5, 7001}, {0, 4}}) {
    SCOPED_TRACE(c10::str(at::IntArrayRef(sizes)));
    const Tensors inputs{at::randn(sizes) * 3, at::randn(sizes)};
    expect_agreement(
        inputs, [](const Tensors& in) { return swiglu(in[0], in[1]); },
        [](const Tensors& in) { return at::silu(in[0]) * in[1]; });
    for (const char* approximate : {"none", "tanh"}) {
      expect_agreement(
          inputs, [&](const Tensors& in) { return geglu(in[0], in[1], approximate); },
          [&](const Tensors& in) { return at::gelu(in[0], approximate) * in[1]; });
    }
  }
}

TEST_F(Operators, GatesTakeTheHalvesOfOneProjectionAndExtremeValues) {
  const Tensors inputs{
      at::tensor({-200.0, 1.0, -20.0, 1.0, 0.0, 1.0, 20.0, 1.0, 200.0, 1.0}).view({5, 2})};
  const auto gate = [](const Tensors& in) { return in[0].select(1, 0); };
  const auto up = [](const Tensors& in) { return in[0].select(1, 1); };
  expect_agreement(
      inputs, [&](const Tensors& in) { return swiglu(gate(in), up(in)); },
      [&](const Tensors& in) { return at::silu(gate(in)) * up(in); });
  expect_agreement(
      inputs, [&](const Tensors& in) { return geglu(gate(in), up(in), "tanh"); },
      [&](const Tensors& in) { return at::gelu(gate(in), "tanh") * up(in); });
  EXPECT_TRUE(swiglu(ones({9}) * std::nan(""), ones({9})).isnan().all().item<bool>());
}

TEST_F(Operators, LinearCrossEntropy) {
  int variant = 0;
  for (const auto [rows, width, classes] :
       {std::array<std::int64_t, 3>{1, 1, 2}, {7, 5, 3}, {21, 8, 64}, {45, 9, 2059}, {5, 0, 11}}) {
    // The input's gradient is a sum over the classes, which some BLAS libraries add one by one.
    float_roundings_ = std::max(16.0, std::sqrt(classes));
    for (const auto reduction : {at::Reduction::Mean, at::Reduction::Sum, at::Reduction::None}) {
      // All rows at once, in two chunks or so, and a row at a time.
      for (const std::int64_t bytes :
           {std::int64_t{1} << 30, rows * classes * 2, std::int64_t{1}}) {
        ++variant;
        SCOPED_TRACE(c10::str(rows, " x ", width, " x ", classes, ", variant ", variant));
        Tensors inputs{at::randn({rows, width}), at::randn({classes, width}) / 4};
        if (variant % 2 == 0) inputs.push_back(at::randn({classes}) / 2);
        Options options = Options().reduction(reduction).max_logit_bytes(bytes).ignore_index(-1);
        if (variant % 4 < 2) options.soft_cap(1.5);
        const at::Tensor target = at::randint(classes, {rows}, at::kLong);
        target[0] = classes - 1;
        target.slice(0, 1, rows, 3).fill_(-1);
        expect_loss_agreement(inputs, target, options);
      }
    }
  }
}

TEST_F(Operators, LinearCrossEntropyOfBatchesFrozenWeightsAndNoRows) {
  for (const auto reduction : {at::Reduction::Sum, at::Reduction::None}) {
    const Options options = Options().reduction(reduction).ignore_index(2);
    const at::Tensor weight = at::randn({13, 4}) / 4;
    expect_loss_agreement({at::randn({2, 3, 4}), weight}, at::randint(13, {2, 3}, at::kLong),
                          options,
                          /*frozen=*/1);
    expect_loss_agreement({at::randn({4}), weight}, at::full({}, 5, at::kLong), options);
    expect_loss_agreement({at::randn({0, 4}), weight, at::randn({13})}, at::zeros({0}, at::kLong),
                          options);
  }
}

TEST_F(Operators, TheMeanOfNoTargetsIsNanWithZeroGradients) {
  for (const std::int64_t rows : {0, 3}) {
    const at::Tensor weight = ones({5, 2}).requires_grad_();
    const at::Tensor loss =
        linear_cross_entropy(ones({rows, 2}), weight, zero_targets({rows}) - 100);
    loss.backward();
    EXPECT_TRUE(loss.isnan().item<bool>());
    EXPECT_FALSE(weight.grad().any().item<bool>());
  }
}

TEST_F(Operators, HugeAndMaskedLogitsAreExactAndANanShows) {
  const at::Tensor bias = at::tensor({1e4, 1e4, -kInfinity, -1e4}).to(device_, at::kFloat);
  const auto loss = [&] {
    return linear_cross_entropy(ones({1, 1}), ones({4, 1}), zero_targets({1}), Options().bias(bias))
        .item<double>();
  };
  EXPECT_NEAR(loss(), std::log(2), 1e-6);
  bias[3].fill_(std::nan(""));
  EXPECT_TRUE(std::isnan(loss()));
}

// Unscaled, each of these probabilities would round to zero.
TEST_F(Operators, Fp16KeepsTheSmallGradientsOfAScaledLoss) {
  const at::Tensor bias = ones({9}).mul(-20).to(at::kHalf);
  bias[0].fill_(0);
  const at::Tensor weight = ones({9, 1}).zero_().to(at::kHalf).requires_grad_();
  (linear_cross_entropy(ones({1, 1}).to(at::kHalf), weight, zero_targets({1}),
                        Options().bias(bias)) *
   32768)
      .backward();
  EXPECT_NEAR(weight.grad()[1].item<double>() / 32768 / std::exp(-20), 1, 0.01);
}

TEST_F(Operators, TheLossFollowsAutocastAndRunsInInferenceMode) {
  const at::Tensor input = at::randn({6, 8}).to(device_);
  const at::Tensor weight = at::randn({10, 8}).to(device_).requires_grad_();
  const at::Tensor target = zero_targets({6});
  const at::Tensor rounded = [&] {
    const c10::InferenceMode inference;
    return linear_cross_entropy(input.to(at::kBFloat16), weight.to(at::kBFloat16), target);
  }();
  at::autocast::set_autocast_dtype(device_.type(), at::kBFloat16);
  at::autocast::set_autocast_enabled(device_.type(), true);
  const at::Tensor loss = linear_cross_entropy(input, weight, target);
  at::autocast::set_autocast_enabled(device_.type(), false);
  EXPECT_EQ(loss.scalar_type(), at::kFloat);
  EXPECT_TRUE(is_close(loss, rounded));
  loss.backward();
  EXPECT_EQ(weight.grad().scalar_type(), at::kFloat);
}

TEST_F(Operators, OnlySomeLogitsAreHeld) {
  if (device_.is_cpu()) GTEST_SKIP() << "only a GPU's allocator counts";
  const at::Tensor input = ones({512, 2}).requires_grad_();
  const at::Tensor weight = ones({1024, 2}).requires_grad_();
  const auto step = [&] {
    linear_cross_entropy(input, weight, zero_targets({512}), Options().max_logit_bytes(128 << 10))
        .backward();
  };
  step();  // cuBLAS takes its workspace.
  const auto allocated = [] { return at::accelerator::getDeviceStats(0).allocated_bytes[0]; };
  at::accelerator::resetPeakStats(0);
  const std::int64_t before = allocated().current;
  step();
  // All would take 2 MiB.
  EXPECT_LT(allocated().peak - before, 192 << 10);
}

TEST_F(Operators, ATargetThatIsNoClassIsNeverSilent) {
  for (const int target : {-1, 4}) {
    const auto loss = [&] {
      return linear_cross_entropy(ones({2, 3}), ones({4, 3}), zero_targets({2}) + target);
    };
    if (device_.is_cpu()) {
      EXPECT_THAT(loss, throws(c10::str("from 0 to 3, or -100 to be ignored, not ", target)));
    } else {
      EXPECT_TRUE(loss().isnan().item<bool>());
    }
  }
}

TEST_F(Operators, UnsuitableArgumentsAreNamed) {
  const at::Tensor x = ones({2, 4});
  const at::Tensor target = zero_targets({2});
  const at::Tensor heads = ones({1, 2, 1, 4});
  const std::vector<std::pair<std::function<void()>, std::string>> calls{
      {[&] { lockstep::rms_norm(x, ones({3})); }, "a weight of [width], not [2, 4] and [3]"},
      {[&] { lockstep::rms_norm(x, {}); }, "a dense tensor for weight"},
      {[&] { lockstep::rms_norm(x, ones({4}), -1); }, "an eps of 0 or more"},
      {[&] { swiglu(x, x.to(at::kLong)); }, "lockstep::swiglu needs float, double, bf16 or fp16"},
      {[&] { swiglu(x, x[0]); }, "of one shape and dtype"},
      {[&] { geglu(x, x, "fast"); }, "not 'fast'"},
      {[&] { rope(x, x, x); }, "[batch, length, heads, size]"},
      {[&] { rope(heads, x, x); }, "[length, size / 2]"},
      {[&] { rope(heads, ones({2, 2}).requires_grad_(), ones({2, 2})); }, "do not require grad"},
      {[&] { linear_cross_entropy(x, x.t(), target); }, "a weight of [classes, width]"},
      {[&] { linear_cross_entropy(x, x.to(at::kHalf), target); }, "one dtype, not Float and Half"},
      {[&] { linear_cross_entropy(x, x, target.to(at::kInt)); }, "int64 targets of shape [2]"},
      {[&] { linear_cross_entropy(x, x, target, Options().bias(x[0])); }, "a bias of [2]"},
      {[&] { linear_cross_entropy(x, x, target, Options().soft_cap(0)); }, "a positive soft_cap"},
  };
  for (const auto& [call, message] : calls) EXPECT_THAT(call, throws(message));
}

TEST_F(Operators, ASecondDerivativeIsRefused) {
  const at::Tensor x = ones({1, 1, 1, 2}).requires_grad_();
  for (const at::Tensor& result :
       {swiglu(x, x), rope(x, ones({1, 1}), ones({1, 1})),
        linear_cross_entropy(x, ones({3, 2}), zero_targets({1, 1, 1}))}) {
    EXPECT_THAT(
        [&] { torch::autograd::grad({result.sum()}, {x}, {}, true, /*create_graph=*/true); },
        throws("a backward without create_graph"));
  }
  if (!device_.is_cpu()) return;
  EXPECT_THAT(
      [&] { lockstep::rms_norm(x, ones({2})).sum().backward({}, true, /*create_graph=*/true); },
      throws("a backward without create_graph"));
}

// By a square mask, which is what the operator must do without.
at::Tensor plain_attention(const Tensors& in, const AttentionOptions& options) {
  const auto by_head = [&](const at::Tensor& tensor) {
    return tensor.flatten(0, 1)
        .repeat_interleave(in[0].size(2) / tensor.size(2), 1)
        .transpose(0, 1);
  };
  at::Tensor scores = by_head(in[0]).bmm(by_head(in[1]).mT()) *
                      options.scale().value_or(1 / std::sqrt(in[0].size(3)));
  if (const auto cap = options.soft_cap()) scores = (scores / *cap).tanh() * *cap;
  const at::Tensor sequence = at::repeat_interleave(
      options.lengths().empty() ? at::full({in[0].size(0)}, in[0].size(1), at::kLong)
                                : at::tensor(options.lengths()));
  const at::Tensor tokens = at::arange(sequence.size(0));
  const at::Tensor behind = tokens.unsqueeze(1) - tokens;
  const at::Tensor is_hidden = (sequence.unsqueeze(1) != sequence) | (behind < 0) |
                               (behind >= options.window().value_or(1 << 20));
  return scores.masked_fill(is_hidden, -kInfinity)
      .softmax(-1)
      .bmm(by_head(in[2]))
      .transpose(0, 1)
      .reshape(in[0].sizes());
}

TEST_F(Operators, CausalAttention) {
  const Tensors inputs = {at::randn({2, 70, 4, 8}), at::randn({2, 70, 2, 8}),
                          at::randn({2, 70, 2, 8})};
  for (const bool is_packed : {false, true}) {
    for (AttentionOptions options :
         {AttentionOptions(), AttentionOptions().window(5).scale(0.2),
          AttentionOptions().soft_cap(2), AttentionOptions().window(40).soft_cap(3)}) {
      if (is_packed) options.lengths({1, 49, 20, 66, 4});
      expect_agreement(
          inputs, [&](const Tensors& in) { return causal_attention(in[0], in[1], in[2], options); },
          [&](const Tensors& in) { return plain_attention(in, options); });
    }
  }
  for (const auto& [options, message] : {std::pair(AttentionOptions().lengths({70, 71}), "add up"),
                                         {AttentionOptions().lengths({140, 0}), "positive lengths"},
                                         {AttentionOptions().window(0), "positive window"},
                                         {AttentionOptions().dropout(1), "dropout"}}) {
    EXPECT_THAT([&] { causal_attention(inputs[0], inputs[1], inputs[2], options); },
                throws(message));
  }
  EXPECT_THAT([&] { causal_attention(inputs[1], inputs[0], inputs[0]); }, throws("heads divide"));
}

// Given one-hot values, the result is the weights themselves, and shows which were dropped.
TEST_F(Operators, AttentionDropsTheSameWeightsInBackward) {
  for (const at::ScalarType dtype : {at::kDouble, at::kHalf}) {
    const auto options = AttentionOptions().lengths({10, 6}).window(7);
    const Tensors plain = {at::randn({1, 16, 1, 16}, dtype).to(at::kDouble).requires_grad_(),
                           at::randn({1, 16, 1, 16}, dtype).to(at::kDouble),
                           at::eye(16, at::kDouble).view({1, 16, 1, 16})};
    const auto ours = [&](int i) {
      return plain[i].detach().to(device_, dtype).clone().requires_grad_();
    };
    const at::Tensor query = ours(0);
    const at::Tensor value = ours(2);
    const at::Tensor actual =
        causal_attention(query, ours(1), value, AttentionOptions(options).dropout(0.25));
    const at::Tensor weights = plain_attention(plain, options);
    const at::Tensor is_kept = actual.cpu().ne(0);
    EXPECT_NEAR(is_kept.sum().item<double>() / weights.ne(0).sum().item<double>(), 0.75, 0.2);
    const at::Tensor expected = weights * is_kept / 0.75;
    const at::Tensor seed = at::randn(expected.sizes(), dtype);
    actual.backward(seed.to(device_));
    expected.backward(seed.to(at::kDouble));
    expect_close(actual, expected, dtype, "the result");
    expect_close(query.grad(), plain[0].grad(), dtype, "the query's gradient");
    expect_close(value.grad().squeeze(), expected.squeeze().t().mm(seed.squeeze().to(at::kDouble)),
                 dtype, "the value's gradient");
  }
}

}  // namespace
}  // namespace lockstep::testing
