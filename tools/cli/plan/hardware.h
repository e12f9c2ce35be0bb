#pragma once

namespace lockstep::internal::cli {

// Sizes are in bytes, and rates in bytes a second.
struct Hardware {
  int ranks = 0;
  int ranks_per_node = 0;
  bool on_gpu = false;
  double memory = 0;       // Per rank.
  double host_memory = 0;  // Per node, beside GPUs.
  bool has_disk = false;   // For offloading.

  double flops = 0;  // Per rank: a GPU's peak in bf16, or a CPU's in fp32.
  double memory_bandwidth = 0;
  double neighbour_bandwidth = 0;  // From a GPU to those of its node.
  double network = 0;              // From a node to the others.

  // The rest is left to fragmentation, and to the prediction's own error.
  double usable() const { return 0.87 * memory; }
};

}  // namespace lockstep::internal::cli
