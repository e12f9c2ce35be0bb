#pragma once

#include <array>
#include <string_view>

namespace lockstep::internal::cli {

struct Gpu {
  std::string_view name;
  // About what CUDA reports, which for some is less than the data sheet's figure.
  double gib;
};

inline constexpr auto kGpus = std::to_array<Gpu>({{"a10", 22},
                                                  {"a100-40", 39},
                                                  {"a100", 79},
                                                  {"l4", 22},
                                                  {"l40s", 44},
                                                  {"h100", 79},
                                                  {"h200", 139},
                                                  {"b200", 178},
                                                  {"rtx3090", 23},
                                                  {"rtx4090", 23}});

}  // namespace lockstep::internal::cli
