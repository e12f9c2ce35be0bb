#include "lockstep/examples/transformer/gather_report.h"

#include <ATen/DeviceAccelerator.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <cstddef>
#include <fstream>
#include <string>
#include <vector>

namespace transformer {
namespace {

// Each rank sends one row of these.
enum Column : std::uint8_t {
  kLossSum,
  kTokens,
  kGradNorm,
  kLr,
  kPeakMemory,
  kExposed,
  kStop,
  kColumnCount
};

std::int64_t peak_memory_bytes(c10::Device device) {
  if (!device.is_cpu()) {
    constexpr auto kAllPools = static_cast<std::size_t>(c10::CachingAllocator::StatType::AGGREGATE);
    return at::accelerator::getDeviceStats(device.index()).allocated_bytes[kAllPools].peak;
  }
  // getrusage() would also count the launcher's memory before exec.
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != "VmHWM:") {
  }
  std::int64_t kib = 0;
  status >> kib;
  return kib * 1024;
}

at::Tensor make_row(const std::optional<LocalStep>& local, c10::Device device) {
  const at::Tensor row = at::zeros({kColumnCount}, at::device(device).dtype(at::kDouble));
  row[kPeakMemory].fill_(peak_memory_bytes(device));
  if (local) {
    row[kLossSum].copy_(local->loss_sum);
    row[kTokens].fill_(local->tokens);
    row[kGradNorm].copy_(local->grad_norm);
    row[kLr].fill_(local->lr);
  }
  return row;
}

}  // namespace

StepReport gather_report(const lockstep::World& world, lockstep::Profiler& profiler,
                         const std::optional<LocalStep>& local, bool asked_to_stop) {
  const at::Tensor mine = make_row(local, world.device());
  mine[kStop].fill_(asked_to_stop);
  mine[kExposed].fill_(profiler.take_exposed_time().count());
  const at::Tensor table = at::stack(world.all_gather(mine)).cpu();
  const auto rows = table.accessor<double, 2>();
  StepReport report;
  double loss_sum = 0;
  for (int rank = 0; rank < world.size(); ++rank) {
    const auto row = rows[rank];
    report.peak_memory_bytes =
        std::max(report.peak_memory_bytes, static_cast<std::int64_t>(row[kPeakMemory]));
    report.asked_to_stop |= row[kStop] != 0;
    if (row[kTokens] == 0) {
      report.joined_ranks.push_back(rank);
      continue;
    }
    ++report.active_ranks;
    loss_sum += row[kLossSum];
    report.exposed_seconds += row[kExposed];
    report.tokens += static_cast<std::int64_t>(row[kTokens]);
    // These two are the same on all active ranks.
    report.grad_norm = row[kGradNorm];
    report.lr = row[kLr];
  }
  report.loss = loss_sum / static_cast<double>(report.tokens);
  report.exposed_seconds /= report.active_ranks;
  return report;
}

}  // namespace transformer
