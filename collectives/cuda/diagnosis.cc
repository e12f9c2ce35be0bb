#include "lockstep/collectives/cuda/diagnosis.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

namespace lockstep::internal {
namespace {

constexpr int kLeastCapability = 8;

std::string dotted(int version) { return absl::StrCat(version / 1000, ".", version % 1000 / 10); }

}  // namespace

Gpus diagnose(const CudaReport& report) {
  if (!report.capabilities.empty()) {
    const int best = std::ranges::max(report.capabilities);
    if (best >= kLeastCapability) return {.count = static_cast<int>(report.capabilities.size())};
    return {.why_none = absl::StrCat("this host's GPUs have compute capability ", best,
                                     ".x, and Lockstep needs ", kLeastCapability, ".0 or more"),
            .broken = true};
  }
  const std::optional<std::string>& visible = report.visible_devices;
  const bool driver_works = report.driver_version != 0 && report.error.empty();
  // Hiding them all is the way to the CPU, whatever state the driver is in.
  if (visible && (driver_works || visible->empty() || *visible == "-1")) {
    return {.why_none = absl::StrCat("CUDA_VISIBLE_DEVICES='", *visible, "' shows no GPU")};
  }
  if (driver_works) return {.why_none = "the NVIDIA driver finds no GPU"};
  if (report.driver_version == 0) {
    if (!report.has_device_files) return {.why_none = "this host has no NVIDIA driver"};
    return {
        .why_none = "this host has an NVIDIA GPU, but the driver's libcuda.so.1 cannot be loaded",
        .broken = true};
  }
  if (report.driver_version / 1000 < report.runtime_version / 1000) {
    return {.why_none = absl::StrCat("the NVIDIA driver is too old: it supports CUDA ",
                                     dotted(report.driver_version), ", and this build needs ",
                                     dotted(report.runtime_version)),
            .broken = report.has_device_files};
  }
  return {.why_none = absl::StrCat("CUDA cannot start: ", report.error),
          .broken = report.has_device_files};
}

}  // namespace lockstep::internal
