// The CUDA kernels over flat memory, against the CPU's.
#include "lockstep/kernels/kernels.h"

#include <ATen/ops/equal.h>
#include <ATen/ops/full.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/zeros.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <vector>

#include "lockstep/collectives/cuda/cuda.h"
#include "lockstep/kernels/cuda/tiling.h"

namespace lockstep::internal::kernels {
namespace {

constexpr AdamWSettings kSettings = {
    .lr = 1e-2, .beta1 = 0.9, .beta2 = 0.8, .eps = 1e-6, .weight_decay = 0.1};
constexpr std::array kDtypes = {at::kDouble, at::kFloat, at::kBFloat16, at::kHalf};
constexpr std::array<int64_t, 7> kSizes = {
    0, 1, 7, 8, 300, grid::kTileElements, 2 * grid::kTileElements + 13};
constexpr double kInfinity = std::numeric_limits<double>::infinity();

// The same values for both kinds of kernel, with more on either side that must not change.
class Twin {
 public:
  Twin(const at::Tensor& values, int64_t offset, c10::Device device) {
    const int64_t size = values.numel();
    all_expected_ = at::full({kMargin + size + kMargin}, 3, values.options());
    expected = all_expected_.narrow(0, kMargin / 2 + offset, size).copy_(values);
    all_actual_ = all_expected_.clone().to(device);
    actual = all_actual_.narrow(0, kMargin / 2 + offset, size);
  }

  bool agree(double tolerance = 0) const {
    return all_actual_.cpu().allclose(all_expected_, tolerance, tolerance, /*equal_nan=*/true);
  }

  at::Tensor expected;
  at::Tensor actual;

 private:
  static constexpr int64_t kMargin = 32;

  at::Tensor all_expected_;
  at::Tensor all_actual_;
};

at::Tensor random(int64_t size, at::ScalarType dtype) {
  return at::randn({size}, at::kDouble).to(dtype);
}

class Kernels : public ::testing::Test {
 protected:
  void SetUp() override {
    if (const Gpus gpus = find_gpus(); gpus.count == 0) GTEST_SKIP() << gpus.why_none;
  }

  Twin twin(const at::Tensor& values, int64_t offset = 0) const {
    return {values, offset, device_};
  }
  bool is_real() const { return gpu_name(device_) != "stand-in GPU"; }

  c10::Device device_{c10::kCUDA, 0};
};

TEST_F(Kernels, CastAndAccumulateGiveTheCpusBitsAtAnyAlignment) {
  for (const auto to : kDtypes) {
    for (const auto from : kDtypes) {
      for (const int64_t size : kSizes) {
        for (const auto& [out_offset, in_offset] : {std::pair(0, 0), {3, 3}, {5, 1}, {0, 1}}) {
          SCOPED_TRACE(testing::Message() << size << " of " << from << " at " << in_offset << " to "
                                          << to << " at " << out_offset);
          const Twin out = twin(random(size, to), out_offset);
          const Twin in = twin(random(size, from), in_offset);
          accumulate(out.expected, in.expected, 0.3);
          accumulate(out.actual, in.actual, 0.3);
          ASSERT_TRUE(out.agree());
          cast(out.expected, in.expected, 0.3);
          cast(out.actual, in.actual, 0.3);
          ASSERT_TRUE(out.agree() && in.agree());
        }
      }
    }
  }
}

TEST_F(Kernels, CastKeepsSpecialValuesAndWorksInPlace) {
  const at::Tensor values = at::zeros({6}, at::kFloat);
  int index = 0;
  for (const double value : {kInfinity, -kInfinity, std::nan(""), 1e-7, 1e-40, 65520.0}) {
    values[index++].fill_(value);
  }
  const Twin in = twin(values.repeat(5));
  for (const auto dtype : kDtypes) {
    const Twin out = twin(random(30, dtype));
    cast(out.expected, in.expected);
    cast(out.actual, in.actual, 1);
    cast(out.expected, out.expected, 0.5);
    cast(out.actual, out.actual, 0.5);
    EXPECT_TRUE(out.agree()) << dtype;
  }
}

// More slices than one launch takes, of every size, alignment, dtype and kind.
class AdamWTwins {
 public:
  explicit AdamWTwins(c10::Device device) {
    for (int i = 0; i < 130; ++i) {
      const int64_t size = kSizes[i % kSizes.size()];
      const auto dtype = i % 3 == 0 ? at::kDouble : at::kFloat;
      expected.push_back({});
      actual.push_back({});
      const auto add = [&](at::Tensor AdamWSlice::* field, const at::Tensor& values, int offset) {
        const Twin& twin = twins_.emplace_back(values, offset, device);
        expected.back().*field = twin.expected;
        actual.back().*field = twin.actual;
      };
      const int offset = i % 8;
      add(&AdamWSlice::param, random(size, dtype), offset);
      add(&AdamWSlice::grad, random(size, dtype), i % 11 == 0 ? 0 : offset);
      add(&AdamWSlice::exp_avg, random(size, dtype), offset);
      add(&AdamWSlice::exp_avg_sq, random(size, dtype).abs(), offset);
      add(&AdamWSlice::step, at::full({1}, i % 5, at::kLong), 0);
      if (i % 4 == 0) add(&AdamWSlice::max_exp_avg_sq, random(size, dtype).abs(), offset);
      expected.back().grad_scale = actual.back().grad_scale = 1.0 / (1 + i);
      if (i % 5 < 2) continue;
      actual.back().low_precision =
          Twin(random(size, i % 2 == 0 ? at::kBFloat16 : at::kHalf), offset, device).actual;
    }
  }

  bool agree(double tolerance) const {
    return std::ranges::all_of(twins_, [&](const Twin& twin) {
      const bool is_double = twin.actual.scalar_type() == at::kDouble;
      return twin.agree(is_double ? tolerance * 1e-8 : tolerance);
    });
  }

  std::vector<AdamWSlice> expected;
  std::vector<AdamWSlice> actual;

 private:
  std::vector<Twin> twins_;
};

TEST_F(Kernels, AdamWFollowsTheCpuAndWritesTheLowPrecisionCopy) {
  const AdamWTwins slices(device_);
  adamw(slices.expected, kSettings, {});
  adamw(slices.actual, kSettings, {});
  const Twin factor = twin(at::full({1}, 0.25, at::kDouble));
  adamw(slices.expected, kSettings, factor.expected);
  adamw(slices.actual, kSettings, factor.actual);
  // A GPU's pow() may differ in its last bit.
  EXPECT_TRUE(slices.agree(is_real() ? 1e-6 : 0));
  for (const AdamWSlice& slice : slices.actual) {
    if (!slice.low_precision.defined()) continue;
    const at::Tensor rounded = slice.param.cpu().to(at::kFloat).to(slice.low_precision.dtype());
    EXPECT_TRUE(at::equal(slice.low_precision.cpu(), rounded));
  }
}

TEST_F(Kernels, AdamWSkipsAStepWhoseFactorIsNotFinite) {
  const AdamWTwins slices(device_);
  for (const double factor : {kInfinity, std::nan("")}) {
    adamw(slices.actual, kSettings, twin(at::full({1}, factor, at::kDouble)).actual);
  }
  EXPECT_TRUE(slices.agree(0));
}

TEST_F(Kernels, SquaredNormFollowsTheCpuAndRepeatsExactly) {
  std::vector<ScaledTensor> on_cpu;
  std::vector<ScaledTensor> on_grid;
  for (int i = 0; i < 400; ++i) {
    const Twin values =
        twin(random(kSizes[i % kSizes.size()], i % 3 == 0 ? at::kDouble : at::kFloat), i % 4);
    on_cpu.push_back({values.expected, 1.0 + i});
    on_grid.push_back({values.actual, 1.0 + i});
  }
  const auto expected = squared_norm(on_cpu, at::kCPU).item<double>();
  const at::Tensor actual = squared_norm(on_grid, device_);
  EXPECT_EQ(actual.device(), device_);
  EXPECT_NEAR(actual.item<double>(), expected, expected * 1e-13);
  EXPECT_TRUE(at::equal(squared_norm(on_grid, device_), actual));
  EXPECT_EQ(squared_norm({}, device_).item<double>(), 0);
}

TEST_F(Kernels, OneNonFiniteValueIsFoundWhereverItIs) {
  constexpr int64_t kSize = kSizes.back();
  for (const auto dtype : kDtypes) {
    std::vector<at::Tensor> tensors(100, twin(random(9, dtype)).actual);
    tensors.push_back(twin(at::full({kSize}, 65504, dtype), 1).actual);
    const auto found = [&] { return any_non_finite(tensors, device_).item<bool>(); };
    EXPECT_FALSE(found());
    for (const int64_t index : {int64_t{0}, int64_t{500}, grid::kTileElements + 7, kSize - 1}) {
      for (const double value : {kInfinity, -kInfinity, std::nan("")}) {
        tensors.back()[index].fill_(value);
        EXPECT_TRUE(found()) << value << " at " << index << " in " << dtype;
      }
      tensors.back()[index].zero_();
    }
  }
  EXPECT_FALSE(any_non_finite({}, device_).item<bool>());
}

TEST_F(Kernels, ManyAssignmentsGiveTheCpusBits) {
  std::vector<Twin> outs;
  std::vector<Assignment> on_cpu;
  std::vector<Assignment> on_gpu;
  for (int i = 0; i < 120; ++i) {
    const int64_t size = kSizes[i % kSizes.size()];
    const Twin& out = outs.emplace_back(twin(random(size, kDtypes[i % 4]), i % 3));
    on_cpu.push_back({.out = out.expected, .adds = i % 2 == 0});
    on_gpu.push_back({.out = out.actual, .adds = i % 2 == 0});
    if (i % 5 == 0) continue;
    const Twin in = twin(random(size, kDtypes[i / 4 % 4]), i % 3);
    on_cpu.back().in = in.expected;
    on_gpu.back().in = in.actual;
  }
  assign(on_cpu);
  assign(on_gpu);
  for (const Twin& out : outs) EXPECT_TRUE(out.agree());
  EXPECT_FALSE(outs[5].expected.any().item<bool>());
}

// It takes 8 GiB.
TEST_F(Kernels, IndicesPassTwoToTheThirtyTwo) {
  if (!is_real()) GTEST_SKIP() << "it is too large for the stand-in GPU";
  const int64_t size = (int64_t{1} << 32) + 1003;
  const at::Tensor values = at::ones({size}, at::TensorOptions(device_).dtype(at::kBFloat16));
  cast(values, values, 2);
  EXPECT_EQ(values.min().item<float>(), 2);
  EXPECT_EQ(values.max().item<float>(), 2);
  values[size - 1].fill_(kInfinity);
  EXPECT_TRUE(any_non_finite({&values, 1}, device_).item<bool>());
}

// An address that is never followed.
grid::Address at_byte(std::uintptr_t byte, size_t size) {
  return {std::bit_cast<void*>(byte), size};
}

TEST(Tiling, CoversEachIndexOnceAndPacksAreAligned) {
  for (const int64_t count : kSizes) {
    for (int offset = 0; offset < 8; ++offset) {
      const grid::Tiling tiling(count,
                                {at_byte(256 + 4 * offset, 4), at_byte(512 + 2 * offset, 2)});
      std::vector<int> visits(count);
      int singles = 0;
      for (int64_t tile = 0; tile < tiling.tiles(); ++tile) {
        for (int thread = 0; thread < grid::kBlockThreads; ++thread) {
          tiling.walk(tile, thread, [&](int64_t index, int width) {
            singles += width == 1;
            EXPECT_TRUE(width == 1 || (offset + index) % 8 == 0);
            for (int i = 0; i < width; ++i) ++visits.at(index + i);
          });
        }
      }
      EXPECT_THAT(visits, testing::Each(1));
      EXPECT_LT(singles, 2 * grid::kPackElements);
    }
  }
}

TEST(Tiling, ReachesTheEndOfAVeryLongArray) {
  constexpr int64_t kCount = (int64_t{1} << 40) + 5;
  const grid::Tiling tiling(kCount, {at_byte(256, 4)});
  std::vector<int64_t> indices;
  for (int thread = 0; thread < grid::kBlockThreads; ++thread) {
    tiling.walk(tiling.tiles() - 1, thread, [&](int64_t index, int) { indices.push_back(index); });
  }
  EXPECT_THAT(indices,
              testing::ElementsAre(kCount - 5, kCount - 4, kCount - 3, kCount - 2, kCount - 1));
}

}  // namespace
}  // namespace lockstep::internal::kernels
