#include "lockstep/tests/support/ranks.h"

#include <ATen/Parallel.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <string_view>

#include "lockstep/collectives/cuda/cuda.h"
#include "lockstep/collectives/init.h"
#include "lockstep/collectives/transport/staged_transport.h"
#include "lockstep/tests/support/stream_checker.h"

namespace lockstep::testing {
namespace {

bool is_set_to(const char* name, std::string_view value) {
  const char* actual = std::getenv(name);
  return actual != nullptr && actual == value;
}

bool on_cuda() { return is_set_to("LOCKSTEP_TEST_DEVICE", "cuda"); }
bool on_gloo() { return is_set_to("LOCKSTEP_TEST_TRANSPORT", "gloo"); }
bool on_nccl() { return on_cuda() && !on_gloo(); }

// Skips each test, rather than the whole program, so that none is counted as passed.
class SkipWithoutGpu final : public ::testing::EmptyTestEventListener {
  void OnTestStart(const ::testing::TestInfo& /*test*/) override {
    // In a child, as a process that has touched CUDA cannot fork ranks.
    static const bool has_gpu = [] {
      const pid_t child = fork();
      if (child == 0) _exit(internal::find_gpus().count > 0 ? 0 : 1);
      int status = 1;
      waitpid(child, &status, 0);
      return status == 0;
    }();
    if (!has_gpu) GTEST_SKIP() << "there is no GPU";
  }
};

[[maybe_unused]] const bool kListening = [] {
  if (on_cuda()) ::testing::UnitTest::GetInstance()->listeners().Append(new SkipWithoutGpu);
  return true;
}();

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

World init_for_test(const WorldSetup& setup) {
  at::set_num_threads(1);
  if (on_nccl()) share_one_gpu_if_needed();
  return internal::init(setup.options, [&](internal::Runtime::Backend& backend) {
    if (setup.mode == StreamMode::kPlain) return;
    CheckerOptions checks{
        .report = [](const std::string& violation) { ADD_FAILURE() << violation; },
        .dropped_edge = setup.dropped_edge};
    if (setup.mode == StreamMode::kDelayed) {
      checks.delay_seed = (setup.delay_seed * 1000) + backend.transport->rank();
    } else if (backend.device.is_cpu()) {
      backend.streams = make_immediate_streams(std::move(backend.streams));
      backend.transport = internal::make_staged_transport(std::move(backend.transport));
    }
    backend.streams = make_checked_streams(std::move(backend.streams), checks);
  });
}

std::vector<Outcome> launch_world(const Launch& launch, const RankBody& body,
                                  const WorldSetup& setup) {
  return testing::launch(launch, [&](int /*rank*/) { body(init_for_test(setup)); });
}

void on_ranks(int ranks, const RankBody& body) {
  expect_success(launch_world({ranks}, body, {.mode = StreamMode::kDelayed}));
  // A GPU's own streams are immediate already.
  if (on_cuda()) return;
  expect_success(launch_world(
      {ranks}, body,
      {.options = test_options().transport(TransportKind::kGloo), .mode = StreamMode::kImmediate}));
}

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
