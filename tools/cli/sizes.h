#pragma once

#include <string>

#include "absl/strings/str_format.h"

namespace lockstep::internal::cli {

inline constexpr double kMib = 1 << 20;

inline std::string size_of(double bytes) {
  return bytes < 1024 * kMib ? absl::StrFormat("%.0f MiB", bytes / kMib)
                             : absl::StrFormat("%.1f GiB", bytes / kMib / 1024);
}

}  // namespace lockstep::internal::cli
