#pragma once

#include <array>
#include <string_view>

namespace lockstep::internal::cli {

// From the data sheets. Links count one direction.
struct Gpu {
  std::string_view name;
  // About what CUDA reports, which for some is less than the data sheet's figure.
  double gib;
  double teraflops;  // Dense, in bf16.
  bool has_fp8;
  double memory_gb_per_s;
  double neighbour_gb_per_s;  // NVLink, or else PCIe.
  double network_gb_per_s;    // Its share of its node's, in the usual servers.
};

inline constexpr auto kGpus = std::to_array<Gpu>({{"a10", 22, 125, false, 600, 16, 3},
                                                  {"a100-40", 39, 312, false, 1555, 300, 25},
                                                  {"a100", 79, 312, false, 2039, 300, 25},
                                                  {"l4", 22, 121, true, 300, 16, 3},
                                                  {"l40s", 44, 362, true, 864, 16, 6},
                                                  {"h100", 79, 989, true, 3350, 450, 50},
                                                  {"h200", 139, 989, true, 4800, 450, 50},
                                                  {"b200", 178, 2250, true, 7700, 900, 50},
                                                  {"rtx3090", 23, 71, false, 936, 16, 1},
                                                  {"rtx4090", 23, 165, true, 1008, 16, 1}});

}  // namespace lockstep::internal::cli
