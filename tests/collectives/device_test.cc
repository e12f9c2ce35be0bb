// The parts of the GPU path that need no GPU: choosing one, and driving its streams.

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <cstdlib>

#include "lockstep/collectives/device_choice.h"
#include "lockstep/collectives/streams/device_streams.h"
#include "lockstep/tests/support/ranks.h"

namespace lockstep::internal {
namespace {

using ::testing::ElementsAre;
using testing::throws;

Placement local(int rank, int size) { return {.local_rank = rank, .local_size = size}; }

TEST(DeviceChoice, EachRankTakesTheGpuOfItsLocalRank) {
  const DeviceChoice choice = choose_device({}, local(2, 4), {4});
  EXPECT_EQ(choice.device, c10::Device(c10::kCUDA, 2));
  EXPECT_EQ(choice.transport, TransportKind::kNccl);
}

TEST(DeviceChoice, RanksShareAGpuOnlyOverGloo) {
  EXPECT_THAT([] { choose_device({}, local(2, 3), {2}); },
              throws("more ranks than GPUs: local rank 2 of 3 sees 2 GPUs"));
  const DeviceChoice shared =
      choose_device(InitOptions().transport(TransportKind::kGloo), local(3, 4), {2});
  EXPECT_EQ(shared.device, c10::Device(c10::kCUDA, 1));
  EXPECT_EQ(shared.transport, TransportKind::kGloo);
}

TEST(DeviceChoice, TheCpuIsUsedOnlyWhereNoGpuWasExpected) {
  const Gpus none{0, "there is no driver"};
  EXPECT_TRUE(choose_device({}, local(0, 1), none).device.is_cpu());
  EXPECT_TRUE(
      choose_device(InitOptions().device_type(c10::kCPU), local(0, 1), {8}).device.is_cpu());
  EXPECT_THAT([&] { choose_device(InitOptions().device_type(c10::kCUDA), local(0, 1), none); },
              throws("there is no driver"));
  EXPECT_THAT(
      [&] { choose_device(InitOptions().transport(TransportKind::kNccl), local(0, 1), none); },
      throws("NCCL needs a GPU, but there is no driver"));
  EXPECT_THAT([] { choose_device({}, local(0, 1), {0, "the driver is too old", true}); },
              throws("the driver is too old"));
  EXPECT_THAT([] { choose_device(InitOptions().device_type(c10::kXPU), local(0, 1), {}); },
              throws("XPU"));
}

TEST(DeviceChoice, WarnsOfASingleConnection) {
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1", 1);
  EXPECT_THAT(choose_device({}, local(0, 1), {1}).warning,
              ::testing::HasSubstr("MAX_CONNECTIONS=1"));
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "16", 1);
  EXPECT_EQ(choose_device({}, local(0, 1), {1}).warning, "");
  unsetenv("CUDA_DEVICE_MAX_CONNECTIONS");
}

// A device whose streams are numbers, and which notes what is asked of it.
class FakeDevice final : public c10::impl::NoOpDeviceGuardImpl<c10::DeviceType::XLA> {
 public:
  static c10::Stream stream(c10::StreamId id) {
    return c10::Stream(c10::Stream::UNSAFE, c10::Device(c10::DeviceType::XLA, 0), id);
  }

  c10::Stream getStream(c10::Device /*device*/) const noexcept override { return stream(current); }
  c10::Stream exchangeStream(c10::Stream next) const noexcept override {
    return stream(std::exchange(current, next.id()));
  }
  c10::Stream getStreamFromGlobalPool(c10::Device /*device*/, bool /*urgent*/) const override {
    return stream(++created);
  }
  void record(void** event, const c10::Stream& on, c10::DeviceIndex /*index*/,
              c10::EventFlag /*flag*/) const override {
    *event = new c10::StreamId(on.id());
  }
  void block(void* event, const c10::Stream& waiting) const override {
    waits.emplace_back(waiting.id(), *static_cast<c10::StreamId*>(event));
  }
  bool queryEvent(void* /*event*/) const override { return idle; }
  void destroyEvent(void* event, c10::DeviceIndex /*index*/) const noexcept override {
    delete static_cast<c10::StreamId*>(event);
  }

  mutable c10::StreamId current = 0;
  mutable c10::StreamId created = 0;
  mutable std::vector<std::pair<c10::StreamId, c10::StreamId>> waits;
  bool idle = true;
};

struct DeviceStreamsTest : ::testing::Test {
  FakeDevice device;
  c10::impl::DeviceGuardImplRegistrar registered{c10::DeviceType::XLA, &device};
  Monitor monitor{0, {}, std::chrono::milliseconds(20)};
  std::unique_ptr<Streams> streams = make_device_streams(FakeDevice::stream(0).device(), monitor);
};

TEST_F(DeviceStreamsTest, TasksRunOnTheirOwnStreamAndComputeIsTheCallers) {
  device.current = 40;
  std::vector<c10::StreamId> used;
  for (const Stream stream :
       {Stream::kGather, Stream::kReduce, Stream::kFetch, Stream::kStore, Stream::kCompute}) {
    streams->run(stream, "", {}, [&] { used.push_back(device.current); });
  }
  EXPECT_THAT(used, ElementsAre(1, 2, 3, 4, 40));
  streams->follow(Stream::kReduce, Stream::kCompute, Edge::kGradientReady);
  streams->follow(Stream::kCompute, Stream::kGather, Edge::kGathered);
  // The first is the caller's new stream, which follows its old one.
  EXPECT_THAT(device.waits, ElementsAre(std::pair(40, 0), std::pair(2, 40), std::pair(40, 1)));
}

TEST_F(DeviceStreamsTest, AFailedCollectiveFailsTheWorld) {
  EXPECT_THAT(
      [&] { streams->run(Stream::kGather, "", {}, [] { throw Error("link down"); }); },
      ::testing::ThrowsMessage<WorldError>(::testing::HasSubstr("rank 0 failed: link down")));
  EXPECT_EQ(device.current, 0);
}

TEST_F(DeviceStreamsTest, ADeviceThatNeverFinishesTimesOut) {
  streams->drain();
  device.idle = false;
  EXPECT_THAT([&] { streams->drain(); }, throws("timed out after 20ms waiting for the device"));
}

}  // namespace
}  // namespace lockstep::internal
