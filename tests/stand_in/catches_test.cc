// Each mistake that the stand-in GPU is there to catch, beside the right way to do the same.
#include <ATen/ops/empty.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/zeros.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <array>
#include <csignal>
#include <numeric>
#include <thread>

#include "lockstep/collectives/cuda/cuda.h"
#include "lockstep/tests/stand_in/cuda_language.h"
#include "lockstep/tests/stand_in/stand_in.h"
#include "lockstep/tests/support/ranks.h"

namespace lockstep::testing {
namespace {

const c10::Device kGpu(c10::kCUDA, 0);

c10::impl::VirtualGuardImpl api() { return c10::impl::VirtualGuardImpl(c10::kCUDA); }
c10::Stream new_stream() { return api().getStreamFromGlobalPool(kGpu); }
c10::Stream default_stream() { return api().getDefaultStream(kGpu); }
at::Tensor ones_on_gpu() { return at::ones({8}, at::device(kGpu)); }
at::Tensor pinned_zeros() { return at::zeros({8}).pin_memory(); }

c10::Event record(c10::Stream stream) {
  c10::Event event(c10::kCUDA);
  event.record(stream);
  return event;
}

Outcome outcome_of(const std::function<void()>& body) {
  return launch({.ranks = 1}, [&](int /*rank*/) { body(); })[0];
}

// body(true) is right, and body(false) makes the mistake.
void expect_fault(const std::string& message, const std::function<void(bool)>& body) {
  expect_success({outcome_of([&] { body(true); })});
  const Outcome outcome = outcome_of([&] { body(false); });
  EXPECT_EQ(outcome.signal, SIGABRT);
  EXPECT_THAT(outcome.output, ::testing::ContainsRegex("stand-in GPU: " + message));
}

void in_a_process(const std::function<void()>& body) { expect_success({outcome_of(body)}); }

TEST(StandIn, RefusesTensorsOfTwoDevices) {
  in_a_process([] {
    EXPECT_THAT([] { ones_on_gpu().add(at::ones({8})); }, throws("on the same device"));
    EXPECT_EQ(ones_on_gpu().add(at::ones({})).sum().item<float>(), 16);
  });
}

TEST(StandIn, CrashesAHostThatFollowsADevicePointer) {
  const Outcome outcome = outcome_of([] { EXPECT_EQ(*ones_on_gpu().const_data_ptr<float>(), 1); });
  // A sanitizer reports the signal in its own way.
  EXPECT_TRUE(outcome.signal == SIGSEGV || outcome.output.find("SEGV") != std::string::npos);
}

TEST(StandIn, CatchesAReadThatNoEventOrdersAfterAWrite) {
  expect_fault("no event orders a read by .* on stream 1 after a write", [](bool waits) {
    const at::Tensor values = ones_on_gpu();
    const c10::Stream side = new_stream();
    if (waits) record(default_stream()).block(side);
    const c10::StreamGuard guard(side);
    EXPECT_EQ(values.sum().item<float>(), 8);
  });
}

// Reads it on another stream, and returns that one.
c10::Stream read_aside(const at::Tensor& values) {
  const c10::Stream side = new_stream();
  record(default_stream()).block(side);
  const c10::StreamGuard guard(side);
  values.sum();
  return side;
}

TEST(StandIn, CatchesAWriteThatNoEventOrdersAfterARead) {
  expect_fault("no event orders a write by .* after a read", [](bool waits) {
    const at::Tensor values = ones_on_gpu();
    const c10::Stream side = read_aside(values);
    if (waits) record(side).block(default_stream());
    values.mul_(2);
  });
}

TEST(StandIn, CatchesMemoryThatIsFreedWhileAnotherStreamUsesIt) {
  expect_fault("no event orders a free on stream 0 after a read", [](bool tells_the_allocator) {
    const at::Tensor values = ones_on_gpu();
    const c10::Stream side = read_aside(values);
    if (tells_the_allocator) values.record_stream(side);
  });
}

TEST(StandIn, GivesPinnedMemoryItsValuesOnlyOnceTheHostHasWaited) {
  in_a_process([] {
    const at::Tensor pinned = pinned_zeros().copy_(ones_on_gpu(), /*non_blocking=*/true);
    EXPECT_TRUE(pinned.isnan().all().item<bool>());
    record(default_stream()).synchronize();
    EXPECT_EQ(pinned.sum().item<float>(), 8);
  });
}

TEST(StandIn, CatchesAChangeToTheSourceOfACopyInFlight) {
  expect_fault("the host changed the source of a copy", [](bool waits) {
    const at::Tensor pinned = pinned_zeros();
    const at::Tensor values = pinned.to(kGpu, /*non_blocking=*/true);
    if (waits) default_stream().synchronize();
    pinned.fill_(1);
    EXPECT_EQ(values.sum().item<float>(), 0);
  });
}

TEST(StandIn, CatchesAContextOnASecondGpu) {
  expect_fault("a process that uses GPU 3 makes a context on GPU 0", [](bool names_the_gpu) {
    const c10::Device own(c10::kCUDA, 3);
    api().setDevice(own);
    at::ones({1}, at::device(at::kCUDA));
    std::thread([&] {
      at::ones({1}, names_the_gpu ? at::device(own) : at::device(at::kCUDA));
    }).join();
  });
}

TEST(StandIn, RunsAHostFunctionAsLateAsItMayAndCatchesItsCallsIntoCuda) {
  expect_fault("a host function calls CUDA", [](bool stays_on_the_host) {
    static bool has_run = false;
    const auto function = [](void* stays) {
      has_run = true;
      if (!*static_cast<bool*>(stays)) ones_on_gpu();
    };
    const c10::Stream side = new_stream();
    internal::launch_host_function(side, function, &stays_on_the_host);
    ones_on_gpu().sum().item();
    EXPECT_FALSE(has_run);
    side.synchronize();
    EXPECT_TRUE(has_run);
  });
}

TEST(StandIn, RunsBackwardOnAutogradsDeviceThread) {
  in_a_process([] {
    const at::Tensor leaf = ones_on_gpu().requires_grad_();
    std::thread::id thread;
    leaf.register_hook(
        [&](const at::Tensor& /*gradient*/) { thread = std::this_thread::get_id(); });
    leaf.square().sum().backward();
    EXPECT_NE(thread, std::thread::id());
    EXPECT_NE(thread, std::this_thread::get_id());
  });
}

TEST(StandIn, CountsLaunchesBytesAndWaits) {
  in_a_process([] {
    const at::Tensor values = pinned_zeros().to(kGpu, /*non_blocking=*/true).exp().view({2, 4});
    const c10::Event earlier = record(default_stream());
    const at::Tensor sum = values.sum();
    EXPECT_FALSE(earlier.query());
    EXPECT_EQ(stand_in::counts().launches, 3);
    EXPECT_EQ(stand_in::counts().bus_bytes, 32);
    EXPECT_EQ(stand_in::counts().host_waits, 0);
    earlier.synchronize();
    EXPECT_EQ(stand_in::counts().host_waits, 1);
    EXPECT_EQ(stand_in::counts().drains, 0);
    sum.item();
    EXPECT_EQ(stand_in::counts().drains, 1);
    // Memory that is not pinned makes the host wait, whatever it asks for.
    values.exp().copy_(at::ones({2, 4}), /*non_blocking=*/true);
    EXPECT_EQ(stand_in::counts().drains, 2);
  });
}

constexpr int kThreads = 64;

// Each thread takes the index of the one opposite, through shared memory.
std::array<int, kThreads> mirror(bool has_barrier) {
  std::array<int, kThreads> taken{};
  stand_in::run_grid(1, kThreads, [&] {
    __shared__ std::array<int, kThreads> given;
    given[threadIdx.x] = static_cast<int>(threadIdx.x);
    if (has_barrier) __syncthreads();
    taken[kThreads - 1 - threadIdx.x] = given[kThreads - 1 - threadIdx.x];
  });
  return taken;
}

TEST(StandInKernels, AMissingBarrierGivesAWrongResult) {
  std::array<int, kThreads> expected{};
  std::iota(expected.begin(), expected.end(), 0);
  EXPECT_NE(mirror(false), expected);
  EXPECT_EQ(mirror(true), expected);
}

TEST(StandInKernels, ShufflesStayWithinTheirWarp) {
  std::array<double, kThreads> sums{};
  stand_in::run_grid(1, kThreads, [&] {
    double sum = threadIdx.x;
    for (int distance = 16; distance > 0; distance /= 2) sum += __shfl_xor_sync(~0U, sum, distance);
    sums[threadIdx.x] = sum;
  });
  for (int i = 0; i < kThreads; ++i) EXPECT_EQ(sums[i], i < 32 ? 496 : 496 + 1024);
}

TEST(StandInKernels, CatchesABarrierOrAShuffleThatOnlySomeThreadsReach) {
  expect_fault("only some warps of a block reach a barrier", [](bool all) {
    stand_in::run_grid(1, kThreads, [&] {
      if (all || threadIdx.x < 32) __syncthreads();
    });
  });
  expect_fault("only some threads of a warp reach a shuffle", [](bool all) {
    stand_in::run_grid(1, kThreads, [&] {
      if (all || threadIdx.x % 2 == 0) __shfl_xor_sync(~0U, 1, 1);
    });
  });
}

TEST(StandInKernels, CatchesAnEmptyGrid) {
  expect_fault("a kernel is launched with an invalid configuration",
               [](bool has_block) { stand_in::run_grid(has_block ? 1 : 0, kThreads, [] {}); });
}

}  // namespace
}  // namespace lockstep::testing
