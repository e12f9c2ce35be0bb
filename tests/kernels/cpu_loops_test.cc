// Each instruction set against arithmetic.h applied one element at a time, bit for bit.
#include "lockstep/kernels/cpu_loops.h"

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>
#include <gtest/gtest.h>

#include <array>
#include <cstring>
#include <random>
#include <string>
#include <vector>

#include "lockstep/kernels/arithmetic.h"

namespace lockstep::internal::kernels {
namespace {

struct Settings {
  double lr = 1e-2;
  double beta1 = 0.9;
  double beta2 = 0.95;
  double eps = 1e-8;
  double weight_decay = 0.1;
};

// Longer than any range, so that a write past either end shows.
constexpr int64_t kCapacity = 300;

// Calls check(begin, count) for lengths around every register width, at several alignments.
template <typename Check>
void for_each_range(const Check& check) {
  for (const int64_t begin : {0, 1, 3, 7}) {
    for (const int64_t count : {0, 1, 2, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 257}) {
      SCOPED_TRACE(testing::Message() << count << " elements from " << begin);
      check(begin, count);
    }
  }
}

template <typename Check>
void for_each_type(const Check& check) {
  check(0.0);
  check(0.0F);
  check(BFloat16(0));
  check(Half(0));
}

template <typename T>
std::vector<T> random_values(unsigned seed, double least = -2) {
  std::mt19937 generator(seed);
  std::uniform_real_distribution<double> distribution(least, 2);
  std::vector<T> values;
  values.reserve(kCapacity);
  for (int64_t i = 0; i < kCapacity; ++i) values.push_back(convert<T>(distribution(generator)));
  return values;
}

template <typename T>
bool same_bits(const std::vector<T>& a, const std::vector<T>& b) {
  return std::memcmp(a.data(), b.data(), a.size() * sizeof(T)) == 0;
}

bool same_value(float a, float b) {
  return std::isnan(a) ? std::isnan(b) : std::bit_cast<uint32_t>(a) == std::bit_cast<uint32_t>(b);
}

template <typename T>
void expect_reference_adamw(const CpuLoops& loops, bool amsgrad) {
  const AdamWUpdate<T> update(Settings(), /*step=*/3, /*grad_scale=*/0.3);
  const std::vector<T> grad = random_values<T>(0);
  for_each_range([&](int64_t begin, int64_t count) {
    std::array actual = {random_values<T>(1), random_values<T>(2), random_values<T>(3, 0),
                         random_values<T>(4, 0)};
    std::array expected = actual;
    loops.adamw<T>({.param = &actual[0][begin],
                    .grad = &grad[begin],
                    .exp_avg = &actual[1][begin],
                    .exp_avg_sq = &actual[2][begin],
                    .max_exp_avg_sq = amsgrad ? &actual[3][begin] : nullptr},
                   update, count);
    auto& [param, exp_avg, exp_avg_sq, max] = expected;
    for (int64_t i = begin; i < begin + count; ++i) {
      if (amsgrad) {
        update.apply_amsgrad(param[i], grad[i], exp_avg[i], exp_avg_sq[i], max[i]);
      } else {
        update.apply(param[i], grad[i], exp_avg[i], exp_avg_sq[i]);
      }
    }
    EXPECT_EQ(actual, expected);
  });
}

// `Theirs` is libtorch's type of the same format.
template <typename Ours, typename Theirs>
void expect_libtorch_conversions(const CpuLoops& loops) {
  std::vector<Ours> every_value;
  for (uint32_t bits = 0; bits <= 0xffff; ++bits) {
    every_value.push_back(std::bit_cast<Ours>(static_cast<uint16_t>(bits)));
  }
  std::vector<float> widened(every_value.size());
  loops.cast(widened.data(), every_value.data(), 1, std::ssize(widened));
  for (size_t i = 0; i < widened.size(); ++i) {
    ASSERT_TRUE(same_value(widened[i], std::bit_cast<Theirs>(every_value[i]))) << "bits " << i;
  }

  // Every float with 12 low zero bits, which covers all ties, and its two neighbours.
  std::vector<float> floats;
  for (uint32_t high = 0; high < (1U << 20); ++high) {
    for (const uint32_t bits : {(high << 12) - 1, high << 12, (high << 12) + 1}) {
      floats.push_back(std::bit_cast<float>(bits));
    }
  }
  std::vector<Ours> narrowed(floats.size(), Ours(0));
  loops.cast(narrowed.data(), floats.data(), 1, std::ssize(floats));
  for (size_t i = 0; i < floats.size(); ++i) {
    ASSERT_TRUE(same_value(std::bit_cast<Theirs>(narrowed[i]), Theirs(floats[i]))) << floats[i];
  }
}

class CpuLoopsTest : public testing::TestWithParam<InstructionSet> {
 protected:
  void SetUp() override {
    if (GetParam() > best_instruction_set()) GTEST_SKIP() << "not on this processor";
  }

  CpuLoops loops_{GetParam()};
};

TEST_P(CpuLoopsTest, AdamWMatchesTheReference) {
  expect_reference_adamw<float>(loops_, /*amsgrad=*/false);
  expect_reference_adamw<double>(loops_, /*amsgrad=*/false);
}

TEST_P(CpuLoopsTest, AmsGradMatchesTheReference) {
  expect_reference_adamw<float>(loops_, /*amsgrad=*/true);
  expect_reference_adamw<double>(loops_, /*amsgrad=*/true);
}

TEST_P(CpuLoopsTest, CastAndAccumulateMatchTheReference) {
  for_each_type([&]<typename Out>(Out) {
    for_each_type([&]<typename In>(In) {
      const std::vector<In> in = random_values<In>(1);
      const auto scale = static_cast<MathType<Out, In>>(0.3);
      for_each_range([&](int64_t begin, int64_t count) {
        std::vector<Out> actual = random_values<Out>(2);
        std::vector<Out> expected = actual;
        Out* out = &expected[begin];

        loops_.accumulate(&actual[begin], &in[1], 0.3, count);
        for (int64_t i = 0; i < count; ++i) out[i] = plus_scaled(out[i], in[1 + i], scale);
        EXPECT_TRUE(same_bits(actual, expected));

        loops_.cast(&actual[begin], &in[1], 0.3, count);
        for (int64_t i = 0; i < count; ++i) out[i] = scaled<Out>(in[1 + i], scale);
        EXPECT_TRUE(same_bits(actual, expected));
      });
    });
  });
}

TEST_P(CpuLoopsTest, SquaredNormHasTheBaselinesBits) {
  const std::vector<float> values = random_values<float>(1);
  for_each_range([&](int64_t begin, int64_t count) {
    double expected = 0;
    for (int64_t i = begin; i < begin + count; ++i) expected += scaled_square(values[i], 0.3);
    const double actual = loops_.squared_norm(&values[begin], 0.3, count);
    EXPECT_NEAR(actual, expected, 1e-12);
    EXPECT_EQ(actual, CpuLoops(InstructionSet::kBaseline).squared_norm(&values[begin], 0.3, count));
  });
}

TEST_P(CpuLoopsTest, BFloat16RoundsAsLibtorchDoes) {
  expect_libtorch_conversions<BFloat16, c10::BFloat16>(loops_);
}

TEST_P(CpuLoopsTest, HalfRoundsAsLibtorchDoes) {
  expect_libtorch_conversions<Half, c10::Half>(loops_);
}

INSTANTIATE_TEST_SUITE_P(, CpuLoopsTest,
                         testing::Values(InstructionSet::kBaseline, InstructionSet::kAvx2,
                                         InstructionSet::kAvx512),
                         [](const auto& test) { return std::string(name_of(test.param)); });

}  // namespace
}  // namespace lockstep::internal::kernels
