#include "lockstep/tests/support/device.h"

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <string_view>

#include "lockstep/collectives/cuda/cuda.h"

namespace lockstep::testing {
namespace {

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
  if (test_device_type() == c10::kCUDA)
    ::testing::UnitTest::GetInstance()->listeners().Append(new SkipWithoutGpu);
  return true;
}();

}  // namespace

c10::DeviceType test_device_type() {
  const char* name = std::getenv("LOCKSTEP_TEST_DEVICE");
  return name != nullptr && std::string_view(name) == "cuda" ? c10::kCUDA : c10::kCPU;
}

}  // namespace lockstep::testing
