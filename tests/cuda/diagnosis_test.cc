#include "lockstep/collectives/cuda/diagnosis.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

namespace lockstep::internal {
namespace {

auto none(const std::string& why, bool broken) {
  return testing::FieldsAre(0, testing::HasSubstr(why), broken);
}

TEST(Diagnosis, CountsUsableGpus) {
  EXPECT_EQ(diagnose({.driver_version = 13000, .capabilities = {9, 12}}).count, 2);
}

TEST(Diagnosis, AHostWithoutAGpuIsNotBroken) {
  EXPECT_THAT(diagnose({.error = "insufficient"}), none("no NVIDIA driver", false));
  EXPECT_THAT(diagnose({.driver_version = 13000}), none("finds no GPU", false));
  EXPECT_THAT(diagnose({.driver_version = 13000, .error = "a stub"}), none("a stub", false));
}

TEST(Diagnosis, AGpuThatCannotBeUsedIs) {
  CudaReport report{.runtime_version = 13000, .has_device_files = true, .error = "mismatch"};
  EXPECT_THAT(diagnose(report), none("libcuda.so.1 cannot be loaded", true));
  report.driver_version = 12040;
  EXPECT_THAT(diagnose(report), none("supports CUDA 12.4, and this build needs 13.0", true));
  report.driver_version = 13010;
  EXPECT_THAT(diagnose(report), none("CUDA cannot start: mismatch", true));
  EXPECT_THAT(diagnose({.capabilities = {7}}), none("compute capability 7.x", true));
}

TEST(Diagnosis, HidingEveryGpuLeadsToTheCpuEvenWithABadDriver) {
  CudaReport report{.has_device_files = true, .visible_devices = "", .error = "insufficient"};
  EXPECT_THAT(diagnose(report), none("CUDA_VISIBLE_DEVICES=''", false));
  report.visible_devices = "0";
  EXPECT_TRUE(diagnose(report).broken);
}

}  // namespace
}  // namespace lockstep::internal
