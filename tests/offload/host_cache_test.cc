#include "lockstep/offload/host_cache.h"

#include <ATen/ops/empty.h>
#include <c10/core/CPUAllocator.h>
#include <gtest/gtest.h>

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
  EXPECT_LE(host_cache_idle_bytes(), 20 * kMiB);
}

TEST_F(HostCacheTest, WhatStepsDoNotUseIsGivenBack) {
  {
    const at::Tensor once = bytes(8 * kMiB);
    bytes(kMiB);
  }
  for (int step = 0; step < 20; ++step) {
    bytes(kMiB);
    age_host_cache();
  }
  EXPECT_EQ(host_cache_idle_bytes(), kMiB);
}

TEST_F(HostCacheTest, ServesTheRawInterfaceThatOneDnnUses) {
  c10::Allocator* allocator = c10::GetCPUAllocator();
  for (const std::size_t size : {0, 100, 1 << 20})
    allocator->raw_deallocate(allocator->raw_allocate(size));
  EXPECT_EQ(host_cache_idle_bytes(), kMiB);
}

}  // namespace
}  // namespace lockstep::internal
