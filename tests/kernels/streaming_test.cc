#include "lockstep/kernels/streaming.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <vector>

namespace lockstep::internal::kernels {
namespace {

TEST(Streaming, CopiesExactlyItsBytesAtEveryAlignment) {
  std::vector<std::byte> from(400);
  for (std::size_t i = 0; i < from.size(); ++i) from[i] = static_cast<std::byte>(1 + (i % 251));
  for (std::size_t start = 0; start < 64; ++start) {
    for (const std::size_t bytes : {0, 1, 63, 64, 65, 128, 300}) {
      std::vector<std::byte> expected(400);
      std::copy_n(&from[3], bytes, &expected[start]);
      std::vector<std::vector<std::byte>> copies(3, std::vector<std::byte>(400));
      stream_copy(&copies[0][start], &from[3], bytes);
      stream_copy_twice(&copies[1][start], &copies[2][start], &from[3], bytes);
      for (const auto& copy : copies) EXPECT_EQ(copy, expected) << start << " " << bytes;
    }
  }
}

TEST(Streaming, AddsExactlyItsElementsAtEveryAlignment) {
  std::vector<float> values(100);
  std::iota(values.begin(), values.end(), 0.1F);
  for (std::size_t start = 0; start < 16; ++start) {
    for (const std::size_t count : {0, 1, 15, 16, 17, 70}) {
      std::vector<float> expected = values;
      for (std::size_t i = 0; i < count; ++i) expected[start + i] += values[1 + i];
      std::vector<float> sums = values;
      stream_add(&sums[start], &sums[start], &values[1], count);
      EXPECT_EQ(sums, expected) << start << " " << count;
    }
  }
}

}  // namespace
}  // namespace lockstep::internal::kernels
