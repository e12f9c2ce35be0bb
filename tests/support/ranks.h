// Multi-rank tests, on the device that device.h chooses. They use shared memory or NCCL, unless
// LOCKSTEP_TEST_TRANSPORT is `gloo`.
#pragma once

#include <ATen/core/Tensor.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/collectives/streams/streams.h"
#include "lockstep/collectives/world.h"
#include "lockstep/tests/support/device.h"     // IWYU pragma: export
#include "lockstep/tests/support/processes.h"  // IWYU pragma: export

namespace lockstep::testing {

using RankBody = std::function<void(const World&)>;

// What tests pass to init().
InitOptions test_options();

enum class StreamMode : std::uint8_t {
  kPlain,
  kChecked,  // On the CPU: under the stream-order checker, with random delays.
};

struct WorldSetup {
  InitOptions options = test_options();
  StreamMode mode = StreamMode::kChecked;
  std::uint64_t delay_seed = 1;
  std::optional<internal::Edge> dropped_edge{};
};

// launch(), for a body that calls init() itself. Ranks share a GPU if there are too few.
std::vector<Outcome> launch_ranks(const Launch& launch, const std::function<void(int rank)>& body);

// In a rank's process: init(), set up for a test. A violation of stream order fails the test.
World init_for_test(const WorldSetup& setup = {});

// Runs `body` on each rank of a new world.
std::vector<Outcome> launch_world(const Launch& launch, const RankBody& body,
                                  const WorldSetup& setup = {});
// Expects every rank to succeed.
void on_ranks(int ranks, const RankBody& body);
// Expects every rank to fail with all of these in its message.
void expect_all_fail(int ranks, const std::vector<std::string>& fragments, const RankBody& body);

// Compares shapes and values, on any device. With no tolerance, the values must be identical.
::testing::AssertionResult is_close(const at::Tensor& actual, const at::Tensor& expected,
                                    double tolerance = 0);

// Matches a callable that throws a libtorch or Lockstep error with `fragment` in its message.
inline auto throws(const std::string& fragment) {
  return ::testing::ThrowsMessage<c10::Error>(::testing::HasSubstr(fragment));
}

}  // namespace lockstep::testing
