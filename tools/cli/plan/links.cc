#include "lockstep/tools/cli/plan/links.h"

#include <algorithm>
#include <cmath>

namespace lockstep::internal::cli {
namespace {

// Of a link's rate, what collectives reach.
constexpr double kGpuLinkEfficiency = 0.8;
constexpr double kTcpEfficiency = 0.95;
// For each doubling of a group.
constexpr double kGpuLatency = 15e-6;
constexpr double kCpuLatency = 100e-6;
// How often a CPU reads or writes a byte that it exchanges, at both ends together.
constexpr double kSharedMemoryPasses = 3;
constexpr double kTcpPasses = 10;

// Of the group's ranks, those on one node.
double together(const Hardware& hardware, RankGroup group) {
  return std::clamp(hardware.ranks_per_node / group.stride, 1, group.size);
}

// Each rank gets `near` bytes from its own node, and `far` bytes from others.
Traffic traffic_of(const Hardware& hardware, RankGroup group, double near, double far) {
  if (group.size == 1) return {};
  const double latency = std::log2(group.size) * (hardware.on_gpu ? kGpuLatency : kCpuLatency);
  const double between_nodes = far * hardware.ranks_per_node / hardware.network;
  if (hardware.on_gpu) {
    return {latency +
            (std::max(near / hardware.neighbour_bandwidth, between_nodes) / kGpuLinkEfficiency)};
  }
  return {latency + (between_nodes / kTcpEfficiency),
          ((kSharedMemoryPasses * near) + (kTcpPasses * far)) / hardware.memory_bandwidth};
}

}  // namespace

// A value crosses to another node once.
Traffic gather_traffic(const Hardware& hardware, RankGroup group, double bytes) {
  const double here = together(hardware, group);
  return traffic_of(hardware, group, bytes * (1 - (1 / here)),
                    bytes * (1 - (here / group.size)) / here);
}

Traffic all_to_all_traffic(const Hardware& hardware, RankGroup group, double bytes) {
  const double here = together(hardware, group);
  return traffic_of(hardware, group, bytes * (here - 1) / group.size,
                    bytes * (1 - (here / group.size)));
}

Traffic ring_traffic(const Hardware& hardware, RankGroup group, double bytes) {
  const bool crosses = together(hardware, group) < group.size;
  return traffic_of(hardware, {std::min(group.size, 2), group.stride}, crosses ? 0 : bytes,
                    crosses ? bytes : 0);
}

}  // namespace lockstep::internal::cli
