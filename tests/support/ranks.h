#pragma once

#include <ATen/core/Tensor.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <functional>
#include <string>
#include <vector>

#include "lockstep/collectives/world.h"
#include "lockstep/tests/support/processes.h"  // IWYU pragma: export

namespace lockstep::testing {

using RankBody = std::function<void(const World&)>;

// What tests pass to init().
InitOptions test_options();

// Runs `body` on each rank of a new world.
std::vector<Outcome> launch_world(const Launch& launch, const RankBody& body,
                                  const InitOptions& options = test_options());
// The same, expecting every rank to succeed.
void on_ranks(int ranks, const RankBody& body);
// The same, expecting every rank to fail with all of these in its message.
void expect_all_fail(int ranks, const std::vector<std::string>& fragments, const RankBody& body);

// Compares shapes and values, on any device. With no tolerance, the values must be identical.
::testing::AssertionResult is_close(const at::Tensor& actual, const at::Tensor& expected,
                                    double tolerance = 0);

// Matches a callable that throws a libtorch or Lockstep error with `fragment` in its message.
inline auto throws(const std::string& fragment) {
  return ::testing::ThrowsMessage<c10::Error>(::testing::HasSubstr(fragment));
}

}  // namespace lockstep::testing
