#include "lockstep/offload/buffer_pool.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <random>

namespace lockstep::internal {
namespace {

struct RecordingStreams final : Streams {
  void run(Stream, const char*, const Uses&, Task task) override { task(); }
  void call_host(Stream, Task work) override { work(); }
  Event record(Stream) override { return nullptr; }
  void wait(Stream stream, const Event& event, Edge) override {
    if (event) waits.emplace_back(stream, event);
  }
  void drain() override {}

  std::vector<std::pair<Stream, Event>> waits;
};

struct BufferPoolTest : ::testing::Test {
  RecordingStreams streams;
  BufferPool pool{streams, c10::kCPU};
};

TEST_F(BufferPoolTest, TheNextUserWaitsForTheLast) {
  const at::Tensor first = pool.acquire(1000, at::kFloat, Stream::kGather);
  const Event last_use = std::make_shared<EventState>();
  pool.release(first, Stream::kCompute, last_use);
  const at::Tensor second = pool.acquire(400, at::kDouble, Stream::kReduce);
  EXPECT_EQ(second.data_ptr(), first.data_ptr());
  EXPECT_EQ(second.numel(), 400);
  EXPECT_THAT(streams.waits, ::testing::ElementsAre(std::pair(Stream::kReduce, last_use)));
}

TEST_F(BufferPoolTest, ABufferInUseIsNotHandedOut) {
  const at::Tensor first = pool.acquire(1000, at::kByte, Stream::kGather);
  EXPECT_NE(pool.acquire(1000, at::kByte, Stream::kGather).data_ptr(), first.data_ptr());
  EXPECT_EQ(pool.allocated_bytes(), 2000);
}

TEST_F(BufferPoolTest, ASmallRequestLeavesAHugeBufferAlone) {
  pool.release(pool.acquire(100'000, at::kByte, Stream::kGather), Stream::kGather, nullptr);
  pool.acquire(100, at::kByte, Stream::kGather);
  EXPECT_EQ(pool.allocated_bytes(), 100'100);
}

TEST_F(BufferPoolTest, ManySizesSettleAtAFewTimesTheLargest) {
  std::mt19937 random(3);
  at::Tensor held = pool.acquire(1, at::kByte, Stream::kGather);
  for (int i = 0; i < 3000; ++i) {
    const at::Tensor next = pool.acquire(1 + (random() % 100'000), at::kByte, Stream::kGather);
    pool.release(std::exchange(held, next), Stream::kGather, nullptr);
  }
  EXPECT_LE(pool.allocated_bytes(), 6 * 100'000);
}

}  // namespace
}  // namespace lockstep::internal
