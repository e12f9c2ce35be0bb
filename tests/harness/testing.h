// Tests of your own multi-rank code, with GoogleTest.
#pragma once

#include <gtest/gtest.h>  // IWYU pragma: export
#include <torch/arg.h>

#include <chrono>
#include <functional>
#include <optional>

#include "lockstep/collectives/world.h"

namespace lockstep::testing {

struct RankOptions {
  /// By default, the `ranks` of the lockstep_test.
  TORCH_ARG(std::optional<int>, ranks) = std::nullopt;
  /// Ranks that are still running then are killed, and the test fails.
  TORCH_ARG(std::chrono::seconds, deadline) = std::chrono::seconds(120);
  TORCH_ARG(InitOptions, init) = InitOptions().timeout(std::chrono::seconds(60));
};

/// Runs `body` on each rank of a new world on this host, and returns when all have ended. If a rank
/// fails an expectation, throws, crashes or overruns, the test fails with that rank's output.
///
/// Each rank is a new process that runs the current test again up to this call, as a thread-safe
/// death test does, so the test may use tensors and threads before it. Earlier calls do nothing
/// there. What `body` changes in memory stays in its process. Call it from the test's own thread.
void run_on_ranks(const std::function<void(const World&)>& body, const RankOptions& options = {},
                  CallSite site = CallSite::current());

}  // namespace lockstep::testing
