#include "lockstep/tests/support/ranks.h"

#include <ATen/Parallel.h>

#include <cstdlib>
#include <string_view>

#include "lockstep/collectives/cuda/cuda.h"
#include "lockstep/collectives/init.h"
#include "lockstep/tests/support/stream_checker.h"

namespace lockstep::testing {
namespace {

bool on_cuda() { return test_device_type() == c10::kCUDA; }

bool on_gloo() {
  const char* name = std::getenv("LOCKSTEP_TEST_TRANSPORT");
  return name != nullptr && std::string_view(name) == "gloo";
}

// NCCL refuses two ranks on one GPU unless they seem to be on different hosts.
void share_one_gpu_if_needed() {
  if (std::stoi(std::getenv("WORLD_SIZE")) <= internal::find_gpus().count) return;
  setenv("NCCL_HOSTID", std::getenv("RANK"), 1);
  setenv("NCCL_SOCKET_IFNAME", "lo", 1);
  setenv("LOCAL_RANK", "0", 1);
}

}  // namespace

InitOptions test_options() {
  const TransportKind fastest = on_cuda() ? TransportKind::kNccl : TransportKind::kAuto;
  return InitOptions()
      .timeout(std::chrono::seconds(60))
      .device_type(on_cuda() ? c10::kCUDA : c10::kCPU)
      .transport(on_gloo() ? TransportKind::kGloo : fastest);
}

std::vector<Outcome> launch_ranks(const Launch& launch, const std::function<void(int)>& body) {
  return testing::launch(launch, [&](int rank) {
    if (on_cuda() && !on_gloo()) share_one_gpu_if_needed();
    body(rank);
  });
}

World init_for_test(const WorldSetup& setup) {
  at::set_num_threads(1);
  return internal::init(setup.options, [&](internal::Runtime::Backend& backend) {
    if (setup.mode == StreamMode::kPlain) return;
    if (backend.device.is_cpu()) {
      backend.streams = make_checked_streams(
          std::move(backend.streams),
          {.report = [](const std::string& violation) { ADD_FAILURE() << violation; },
           .delay_seed = (setup.delay_seed * 1000) + backend.transport->rank()});
    }
    if (setup.dropped_edge) {
      backend.streams = make_forgetful_streams(std::move(backend.streams), *setup.dropped_edge);
    }
  });
}

std::vector<Outcome> launch_world(const Launch& launch, const RankBody& body,
                                  const WorldSetup& setup) {
  return launch_ranks(launch, [&](int /*rank*/) { body(init_for_test(setup)); });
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
