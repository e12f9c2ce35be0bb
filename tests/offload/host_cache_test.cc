#include "lockstep/offload/host_cache.h"

#include <ATen/ops/empty.h>
#include <c10/core/CPUAllocator.h>
#include <gtest/gtest.h>

#include <array>
#include <random>

namespace lockstep::internal {
namespace {

constexpr std::int64_t kMiB = 1 << 20;

struct HostCacheTest : ::testing::Test {
  HostCacheTest() {
    install_host_cache();
    for (int step = 0; step < 20; ++step) age_host_cache();
  }
  static at::Tensor bytes(std::int64_t count) { return at::empty({count}, at::kByte); }
};

TEST_F(HostCacheTest, AFreedBlockServesTheNextTensorOfAboutItsSize) {
  const void* first = bytes((4 * kMiB) - 1000).fill_(7).data_ptr();
  EXPECT_EQ(host_cache_idle_bytes(), 4 * kMiB);
  const at::Tensor second = bytes(4 * kMiB);
  EXPECT_EQ(second.data_ptr(), first);
  EXPECT_EQ(second[5].item<int>(), 7);
  EXPECT_NE(bytes(4 * kMiB).data_ptr(), first);
}

TEST_F(HostCacheTest, VaryingSizesDoNotPileUp) {
  for (std::int64_t size = kMiB; size <= 16 * kMiB; size += kMiB / 8) bytes(size);
  EXPECT_LE(host_cache_idle_bytes(), 32 * kMiB);
}

TEST_F(HostCacheTest, WhatStepsDoNotUseIsGivenBack) {
  {
    const at::Tensor once = bytes(64 * kMiB);
    bytes(kMiB);
  }
  for (int step = 0; step < 20; ++step) {
    bytes(kMiB);
    age_host_cache();
  }
  EXPECT_EQ(host_cache_idle_bytes(), 17 * kMiB);
}

TEST_F(HostCacheTest, SmallTensorsShareALargeOnesMemoryAndGiveItBack) {
  const void* whole = bytes(6 * kMiB).data_ptr();
  {
    const std::array parts{bytes(kMiB), bytes(2 * kMiB), bytes(3 * kMiB)};
    EXPECT_EQ(host_cache_idle_bytes(), 0);
  }
  EXPECT_EQ(bytes(6 * kMiB).data_ptr(), whole);
}

TEST_F(HostCacheTest, LiveTensorsKeepTheirValuesWhateverComesAndGoes) {
  std::minstd_rand dice(1);
  std::array<at::Tensor, 16> live;
  for (int turn = 0; turn < 1000; ++turn) {
    const auto slot = static_cast<std::int64_t>(dice() % live.size());
    if (at::Tensor& old = live[slot]; old.defined()) {
      ASSERT_TRUE(old.eq(slot).all().item<bool>()) << turn;
      old.reset();
    } else {
      old = bytes((kMiB / 8) + static_cast<std::int64_t>(dice() % kMiB)).fill_(slot);
    }
    if (turn % 10 == 0) age_host_cache();
  }
}

TEST_F(HostCacheTest, ServesTheRawInterfaceThatOneDnnUses) {
  c10::Allocator* allocator = c10::GetCPUAllocator();
  for (const std::size_t size : {0, 100, 1 << 20})
    allocator->raw_deallocate(allocator->raw_allocate(size));
  EXPECT_EQ(host_cache_idle_bytes(), kMiB);
}

}  // namespace
}  // namespace lockstep::internal
