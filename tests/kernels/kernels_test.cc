// The tensor interface against libtorch's own operators and optimizer.
#include "lockstep/kernels/kernels.h"

#include <ATen/Parallel.h>
#include <ATen/ops/allclose.h>
#include <ATen/ops/equal.h>
#include <ATen/ops/full.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <torch/optim/adamw.h>

#include <chrono>
#include <cmath>
#include <condition_variable>
#include <limits>
#include <mutex>
#include <set>
#include <thread>
#include <tuple>
#include <vector>

#include "lockstep/kernels/thread_pool.h"

namespace lockstep::internal::kernels {
namespace {

using testing::HasSubstr;

constexpr AdamWSettings kSettings = {
    .lr = 1e-2, .beta1 = 0.9, .beta2 = 0.8, .eps = 1e-6, .weight_decay = 0.1};
constexpr int64_t kSeveralChunks = 100'003;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

class ScopedThreads {
 public:
  explicit ScopedThreads(int count) { at::set_num_threads(count); }
  ~ScopedThreads() { at::set_num_threads(before_); }

 private:
  int before_ = at::get_num_threads();
};

// Starts one element into its storage, as a parameter's slice of a shard may.
at::Tensor random_view(int64_t size, at::ScalarType dtype = at::kFloat) {
  return at::randn({size + 1}, at::kDouble).to(dtype).narrow(0, 1, size);
}

AdamWSlice fresh_slice(const at::Tensor& param, const at::Tensor& grad) {
  AdamWSlice slice;
  slice.param = param.clone();
  slice.grad = grad;
  slice.exp_avg = at::zeros_like(param);
  slice.exp_avg_sq = at::zeros_like(param);
  slice.step = at::zeros({}, at::kLong);
  return slice;
}

at::Tensor scalar(double value) { return at::full({}, value, at::kDouble); }

auto throws(const std::string& text) { return testing::ThrowsMessage<c10::Error>(HasSubstr(text)); }

class AdamWParityTest : public testing::TestWithParam<std::tuple<at::ScalarType, bool>> {};

TEST_P(AdamWParityTest, FollowsLibtorchsOptimizer) {
  const auto [dtype, amsgrad] = GetParam();
  std::vector<at::Tensor> expected;
  std::vector<AdamWSlice> slices;
  for (const int64_t size : {int64_t{1}, int64_t{0}, int64_t{37}, kSeveralChunks}) {
    expected.push_back(random_view(size, dtype));
    slices.push_back(fresh_slice(expected.back(), {}));
    slices.back().grad_scale = 1.0 / static_cast<double>(slices.size());
    if (amsgrad) slices.back().max_exp_avg_sq = at::zeros({size}, dtype);
  }
  torch::optim::AdamW optimizer(expected, torch::optim::AdamWOptions(kSettings.lr)
                                              .betas({kSettings.beta1, kSettings.beta2})
                                              .eps(kSettings.eps)
                                              .weight_decay(kSettings.weight_decay)
                                              .amsgrad(amsgrad));
  constexpr int kSteps = 10;
  for (int step = 1; step <= kSteps; ++step) {
    const double factor = 1.0 / step;  // Shrinking gradients set AMSGrad apart.
    for (size_t i = 0; i < slices.size(); ++i) {
      slices[i].grad = random_view(expected[i].numel(), dtype);
      expected[i].mutable_grad() = slices[i].grad.mul(slices[i].grad_scale * factor);
    }
    optimizer.step();
    adamw(slices, kSettings, scalar(factor));
  }
  const double tolerance = dtype == at::kFloat ? 1e-6 : 1e-14;
  for (size_t i = 0; i < slices.size(); ++i) {
    EXPECT_TRUE(at::allclose(slices[i].param, expected[i], tolerance, tolerance)) << "slice " << i;
    EXPECT_EQ(slices[i].step.item<int64_t>(), kSteps);
  }
}

INSTANTIATE_TEST_SUITE_P(, AdamWParityTest,
                         testing::Combine(testing::Values(at::kFloat, at::kDouble),
                                          testing::Bool()));

TEST(AdamWTest, SlicesOfOneCallKeepTheirOwnDtypeAndStep) {
  const at::Tensor param = random_view(9);
  const at::Tensor grad = random_view(9);
  std::vector together = {fresh_slice(param, grad),
                          fresh_slice(param.to(at::kDouble), grad.to(at::kDouble))};
  together[1].step.fill_(5);
  std::vector apart = {fresh_slice(param, grad), fresh_slice(together[1].param, together[1].grad)};
  apart[1].step.fill_(5);

  adamw(together, kSettings, {});
  for (size_t i = 0; i < apart.size(); ++i) {
    adamw({&apart[i], 1}, kSettings, scalar(1));
    EXPECT_TRUE(at::equal(together[i].param, apart[i].param));
  }
  EXPECT_EQ(together[0].step.item<int64_t>(), 1);
  EXPECT_EQ(together[1].step.item<int64_t>(), 6);
}

TEST(AdamWTest, WritesTheLowPrecisionCopy) {
  for (const auto dtype : {at::kFloat, at::kDouble}) {
    for (const auto low : {at::kBFloat16, at::kHalf}) {
      AdamWSlice slice =
          fresh_slice(random_view(kSeveralChunks, dtype), random_view(kSeveralChunks, dtype));
      slice.low_precision = random_view(kSeveralChunks, low);
      adamw({&slice, 1}, kSettings, {});
      EXPECT_TRUE(at::equal(slice.low_precision, slice.param.to(at::kFloat).to(low)));
    }
  }
}

TEST(AdamWTest, ANonFiniteFactorChangesNothing) {
  const at::Tensor param = random_view(50);
  AdamWSlice slice = fresh_slice(param, random_view(50));
  slice.low_precision = at::zeros({50}, at::kBFloat16);
  for (const double factor : {kInfinity, -kInfinity, std::nan("")}) {
    adamw({&slice, 1}, kSettings, scalar(factor));
  }
  EXPECT_TRUE(at::equal(slice.param, param));
  for (const auto& state : {slice.exp_avg, slice.exp_avg_sq, slice.low_precision, slice.step}) {
    EXPECT_FALSE(state.any().item<bool>());
  }
}

TEST(AdamWTest, ABadSliceIsNamedBeforeAnyIsUpdated) {
  const at::Tensor param = random_view(4);
  std::vector slices = {fresh_slice(param, param), fresh_slice(param, random_view(5))};
  const auto update = [&] { adamw(slices, kSettings, {}); };
  EXPECT_THAT(update, throws("grad has 5 elements, not 4"));
  slices[1].grad = random_view(4, at::kDouble);
  EXPECT_THAT(update, throws("grad has dtype Double"));
  slices[1].grad = random_view(8).slice(0, 0, 8, 2);
  EXPECT_THAT(update, throws("grad is not contiguous"));
  slices[1].grad = at::Tensor();
  EXPECT_THAT(update, throws("grad is undefined"));
  EXPECT_TRUE(at::equal(slices[0].param, param));
  EXPECT_EQ(slices[0].step.item<int64_t>(), 0);
}

TEST(CastTest, CastAndAccumulateMatchLibtorchForEveryPairOfDtypes) {
  const std::vector dtypes = {at::kDouble, at::kFloat, at::kBFloat16, at::kHalf};
  for (const auto to : dtypes) {
    for (const auto from : dtypes) {
      SCOPED_TRACE(testing::Message() << from << " to " << to);
      const auto math = to == at::kDouble || from == at::kDouble ? at::kDouble : at::kFloat;
      const auto rounded = [&](const at::Tensor& exact) {
        return to == at::kDouble ? exact : exact.to(at::kFloat).to(to);
      };
      const at::Tensor in = random_view(kSeveralChunks, from);
      const at::Tensor out = random_view(kSeveralChunks, to);
      const at::Tensor product = in.to(math).mul(0.3);
      const at::Tensor sum = rounded(out.to(math).add(product));
      accumulate(out, in, 0.3);
      EXPECT_TRUE(at::equal(out, sum));
      cast(out, in, 0.3);
      EXPECT_TRUE(at::equal(out, rounded(product)));
    }
  }
}

TEST(CastTest, WorksInPlaceAndOnNothing) {
  const at::Tensor values = random_view(kSeveralChunks);
  const at::Tensor expected = values.mul(8);
  cast(values, values, 4);
  accumulate(values, values);
  cast(values.narrow(0, 0, 0), at::zeros({0}, at::kHalf));
  EXPECT_TRUE(at::equal(values, expected));
}

TEST(CastTest, RefusesWhatItCannotServe) {
  const at::Tensor values = random_view(8);
  EXPECT_THAT([&] { cast(values, at::zeros({8}, at::kInt)); }, throws("in has dtype Int"));
  EXPECT_THAT([&] { accumulate(values, random_view(7)); }, throws("in has 7 elements, not 8"));
  EXPECT_THAT([&] { cast(values.narrow(0, 0, 4), values.narrow(0, 1, 4)); }, throws("memory"));
  EXPECT_THAT([&] { cast(values.to(at::kMeta), values); }, throws("no kernels for meta"));
}

TEST(SquaredNormTest, SumsScaledTensorsOfBothDtypes) {
  const std::vector<ScaledTensor> tensors = {
      {random_view(kSeveralChunks), 0.5}, {random_view(0), 1}, {random_view(33, at::kDouble), -3}};
  double expected = 0;
  for (const auto& [values, scale] : tensors) {
    expected += values.to(at::kDouble).mul(scale).square().sum().item<double>();
  }
  const at::Tensor actual = squared_norm(tensors, at::kCPU);
  EXPECT_EQ(actual.scalar_type(), at::kDouble);
  EXPECT_EQ(actual.dim(), 0);
  EXPECT_NEAR(actual.item<double>(), expected, expected * 1e-13);
  EXPECT_EQ(squared_norm({}, at::kCPU).item<double>(), 0);
}

TEST(SquaredNormTest, IsFiniteExactlyWhenTheValuesAre) {
  const ScaledTensor tensor = {at::full({100}, std::numeric_limits<float>::max(), at::kFloat)};
  const auto norm = [&] { return squared_norm({&tensor, 1}, at::kCPU).item<double>(); };
  EXPECT_TRUE(std::isfinite(norm()));
  tensor.values[99].fill_(-kInfinity);
  EXPECT_EQ(norm(), kInfinity);
  tensor.values[3].fill_(std::nan(""));
  EXPECT_TRUE(std::isnan(norm()));
}

TEST(NonFiniteTest, FindsOneValueInAnyDtype) {
  for (const auto dtype : {at::kDouble, at::kFloat, at::kBFloat16, at::kHalf}) {
    const std::vector tensors = {random_view(0), random_view(kSeveralChunks, dtype)};
    EXPECT_FALSE(any_non_finite(tensors, at::kCPU).item<bool>());
    for (const double value : {kInfinity, -kInfinity, std::nan("")}) {
      tensors[1][kSeveralChunks - 1].fill_(value);
      EXPECT_TRUE(any_non_finite(tensors, at::kCPU).item<bool>()) << value << " in " << dtype;
    }
  }
  const at::Tensor huge = scalar(1e300);
  EXPECT_FALSE(any_non_finite({&huge, 1}, at::kCPU).item<bool>());
}

TEST(ThreadsTest, TheirNumberChangesNoBit) {
  const at::Tensor param = random_view(5 * kSeveralChunks);
  const at::Tensor grad = random_view(5 * kSeveralChunks);
  const auto run_on = [&](int count) {
    const ScopedThreads threads(count);
    const AdamWSlice slice = fresh_slice(param, grad);
    adamw({&slice, 1}, kSettings, {});
    accumulate(slice.param, grad, 0.3);
    const ScaledTensor result = {slice.param};
    return std::pair(slice.param, squared_norm({&result, 1}, at::kCPU).item<double>());
  };
  const auto [expected, expected_norm] = run_on(1);
  for (const int count : {2, 3, 7}) {
    const auto [actual, norm] = run_on(count);
    EXPECT_TRUE(at::equal(actual, expected)) << count << " threads";
    EXPECT_EQ(norm, expected_norm) << count << " threads";
  }
}

TEST(ThreadsTest, TasksRunAtOnceOnLibtorchsPool) {
  constexpr size_t kThreads = 3;
  const ScopedThreads threads(kThreads);
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(30);
  std::mutex mutex;
  std::condition_variable arrived;
  std::set<std::thread::id> seen;
  std::vector<int> runs(100);
  run_on_thread_pool(std::ssize(runs), [&](int64_t task) {
    EXPECT_TRUE(at::in_parallel_region());
    std::unique_lock lock(mutex);
    ++runs[task];
    seen.insert(std::this_thread::get_id());
    arrived.notify_all();
    arrived.wait_until(lock, deadline, [&] { return seen.size() >= kThreads; });
  });
  EXPECT_EQ(seen.size(), kThreads);
  EXPECT_THAT(runs, testing::Each(1));
}

}  // namespace
}  // namespace lockstep::internal::kernels
