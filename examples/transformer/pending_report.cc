#include "lockstep/examples/transformer/pending_report.h"

#include <ATen/DeviceAccelerator.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <cstddef>
#include <fstream>
#include <string>
#include <utility>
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
  kAutosave,
  kReplicaTraffic,
  kColumnCount
};

std::int64_t status_kib(std::string_view label) {
  std::ifstream file("/proc/self/status");
  std::string word;
  while (file >> word && word != label) {
  }
  std::int64_t kib = 0;
  file >> kib;
  return kib;
}

std::int64_t peak_memory_bytes(c10::Device device, int ranks) {
  if (!device.is_cpu()) {
    constexpr auto kAllPools = static_cast<std::size_t>(c10::CachingAllocator::StatType::AGGREGATE);
    return at::accelerator::getDeviceStats(device.index()).allocated_bytes[kAllPools].peak;
  }
  // getrusage() would also count the launcher's memory before exec. Pages that ranks share are
  // divided among them.
  return (status_kib("VmHWM:") - (status_kib("RssShmem:") * (ranks - 1) / ranks)) * 1024;
}

// Pinned on a GPU's host, so that no copy waits.
at::TensorOptions on_host_of(const lockstep::World& world) {
  return at::dtype(at::kDouble).pinned_memory(world.device().is_cuda());
}

at::Tensor sum_of_ranks(const lockstep::World& world, const at::Tensor& values) {
  world.all_reduce(values);
  return at::zeros(values.sizes(), on_host_of(world)).copy_(values, /*non_blocking=*/true);
}

at::Tensor gather_table(const lockstep::World& world, const RankReport& mine) {
  const c10::Device device = world.device();
  const at::TensorOptions on_host = on_host_of(world);
  at::Tensor row = at::zeros({kColumnCount}, on_host);
  auto cells = row.accessor<double, 1>();
  cells[kPeakMemory] = static_cast<double>(peak_memory_bytes(device, world.size()));
  cells[kReplicaTraffic] = static_cast<double>(mine.replica_traffic_bytes);
  cells[kExposed] = mine.exposed_seconds;
  cells[kStop] = mine.asked_to_stop ? 1 : 0;
  cells[kAutosave] = mine.autosave_is_due ? 1 : 0;
  cells[kTokens] = mine.local ? static_cast<double>(mine.local->tokens) : 0;
  cells[kLr] = mine.local ? mine.local->lr : 0;
  row = row.to(device, /*non_blocking=*/true);
  if (mine.local) {
    row[kLossSum].copy_(mine.local->loss_sum);
    row[kGradNorm].copy_(mine.local->grad_norm);
  }
  return at::zeros({world.size(), kColumnCount}, on_host)
      .copy_(at::stack(world.all_gather(row)), /*non_blocking=*/true);
}

}  // namespace

Moment::Moment(c10::Device device) {
  if (device.is_cpu()) return;
  // The backend's default is an event with a time.
  on_device_ = std::make_shared<c10::Event>(device.type(), c10::EventFlag::BACKEND_DEFAULT);
  on_device_->record(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
}

double Moment::seconds_since(const Moment& earlier) const {
  if (!on_device_) return std::chrono::duration<double>(on_host_ - earlier.on_host_).count();
  on_device_->synchronize();
  return earlier.on_device_->elapsedTime(*on_device_) / 1e3;
}

PendingReport::PendingReport(const lockstep::World& world, std::int64_t step, Moment start,
                             const RankReport& mine, RouterBalance* balance)
    : step_(step),
      table_(gather_table(world, mine)),
      balance_(balance),
      router_totals_(balance != nullptr ? sum_of_ranks(world, balance->take_totals(world.device()))
                                        : at::Tensor()),
      start_(std::move(start)),
      end_(world.device()) {}

StepReport PendingReport::read() const {
  StepReport report;
  report.step = step_;
  report.seconds = end_.seconds_since(start_);
  if (balance_ != nullptr) report.routers = balance_->read(router_totals_);
  const auto rows = table_.accessor<double, 2>();
  report.replica_traffic_bytes = static_cast<std::int64_t>(rows[0][kReplicaTraffic]);
  double loss_sum = 0;
  for (int rank = 0; rank < table_.size(0); ++rank) {
    const auto row = rows[rank];
    report.peak_memory_bytes =
        std::max(report.peak_memory_bytes, static_cast<std::int64_t>(row[kPeakMemory]));
    report.asked_to_stop |= row[kStop] != 0;
    report.autosave_is_due |= row[kAutosave] != 0;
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
