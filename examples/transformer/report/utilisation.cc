#include "lockstep/examples/transformer/report/utilisation.h"

#include <algorithm>
#include <array>
#include <vector>

#include "absl/strings/str_split.h"

namespace transformer {
namespace {

struct Gpu {
  std::string_view model;
  std::string_view variant;
  double teraflops;
};

// A variant comes before its plain model.
constexpr auto kGpus = std::to_array<Gpu>({{"A10", "", 125},
                                           {"A100", "", 312},
                                           {"L4", "", 121},
                                           {"L40S", "", 362},
                                           {"H100", "PCIe", 756},
                                           {"H100", "NVL", 835},
                                           {"H100", "", 989},
                                           {"H200", "NVL", 835},
                                           {"H200", "", 989},
                                           {"B200", "", 2250}});

}  // namespace

std::optional<double> peak_flops(std::string_view device_name) {
  const std::vector<std::string_view> words = absl::StrSplit(device_name, absl::ByAnyChar(" -"));
  const auto has = [&](std::string_view word) {
    return word.empty() || std::ranges::find(words, word) != words.end();
  };
  if (has("MIG")) return std::nullopt;  // Only a slice of the GPU.
  for (const Gpu& gpu : kGpus) {
    if (has(gpu.model) && has(gpu.variant)) return gpu.teraflops * 1e12;
  }
  return std::nullopt;
}

double flops_per_token(std::int64_t parameters, std::int64_t layers, std::int64_t width,
                       std::int64_t seq_len) {
  return static_cast<double>((6 * parameters) + (12 * layers * width * seq_len));
}

}  // namespace transformer
