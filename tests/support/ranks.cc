#include "lockstep/tests/support/ranks.h"

#include <ATen/Parallel.h>

namespace lockstep::testing {

InitOptions test_options() { return InitOptions().timeout(std::chrono::seconds(60)); }

std::vector<Outcome> launch_world(const Launch& options, const RankBody& body,
                                  const InitOptions& init_options) {
  return launch(options, [&](int /*rank*/) {
    at::set_num_threads(1);
    body(init(init_options));
  });
}

void on_ranks(int ranks, const RankBody& body) { expect_success(launch_world({ranks}, body)); }

void expect_all_fail(int ranks, const std::vector<std::string>& fragments, const RankBody& body) {
  // Well within the time-out, so that only a prompt error passes.
  for (const Outcome& outcome : launch_world({ranks, std::chrono::seconds(40)}, body)) {
    expect_failure(outcome, fragments);
  }
}

::testing::AssertionResult is_close(const at::Tensor& actual, const at::Tensor& expected,
                                    double tolerance) {
  if (actual.sizes() != expected.sizes()) {
    return ::testing::AssertionFailure()
           << c10::str("shape ", actual.sizes(), " is not ", expected.sizes());
  }
  const at::Tensor a = actual.detach().to(at::kCPU, at::kDouble).clone();
  const at::Tensor b = expected.detach().to(at::kCPU, at::kDouble).clone();
  if (a.allclose(b, /*rtol=*/0, tolerance)) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure()
         << "they differ by up to " << a.sub(b).abs().max().item<double>();
}

}  // namespace lockstep::testing
