#include "lockstep/offload/offloader.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lockstep/collectives/error.h"
#include "lockstep/kernels/kernels.h"
#include "lockstep/offload/memory.h"

namespace lockstep::internal {

struct PolicyAccess {
  static const auto& cpu(const OffloadPolicy& policy) { return policy.cpu_; }
  static const auto& nvme(const OffloadPolicy& policy) { return policy.nvme_; }
};

namespace {

constexpr std::int64_t kLeastHostBudget = 1 << 20;
// The device memory through which optimizer state passes.
constexpr std::int64_t kDeviceStagingBytes = 48 << 20;
// Without a file, the host memory through which gradients pass on their way into a sum.
constexpr std::int64_t kBusBufferBytes = 32 << 20;

// Both are on one device, unless this is a plain copy.
void combine(const at::Tensor& into, const at::Tensor& from, double scale, bool adds) {
  if (adds) {
    kernels::accumulate(into, from, scale);
  } else if (scale != 1 || into.dtype() != from.dtype()) {
    kernels::cast(into, from, scale);
  } else {
    into.copy_(from);
  }
}

void convert(const at::Tensor& into, const at::Tensor& from, bool non_blocking) {
  if (into.dtype() == from.dtype()) {
    into.copy_(from, non_blocking);
  } else {
    kernels::cast(into, from.to(into.device(), from.scalar_type(), non_blocking));
  }
}

}  // namespace

Tiers::Tiers(OffloadPolicy chosen) : policy(std::move(chosen)) {
  if (const auto& cpu = PolicyAccess::cpu(policy)) {
    state = Tier::kHost;
    shards = cpu->optimizer_only() ? Tier::kDevice : Tier::kHost;
  } else if (const auto& nvme = PolicyAccess::nvme(policy)) {
    state = Tier::kFile;
    shards = nvme->shards_in_host_memory() ? Tier::kHost : Tier::kFile;
    check_options(nvme->io());
    if (nvme->folder().empty()) throw Error("NVMeOffloadPolicy needs a folder");
    if (nvme->host_budget_bytes() < kLeastHostBudget) {
      throw Error(absl::StrCat("NVMeOffloadPolicy::host_budget_bytes must be at least ",
                               kLeastHostBudget, ", not ", nvme->host_budget_bytes()));
    }
  }
}

std::string Tiers::describe() const {
  if (state == Tier::kDevice) return "";
  const auto place = [](Tier tier) {
    constexpr std::array kPlaces{"on the device", "in host memory", "on disk"};
    return kPlaces.at(static_cast<std::size_t>(tier));
  };
  return absl::StrCat(", shards ", place(shards), ", optimizer state ", place(state));
}

Offloader::Offloader(Tiers tiers, Streams& streams, c10::Device device,
                     std::chrono::milliseconds timeout)
    : tiers_(std::move(tiers)), streams_(streams), device_(device), timeout_(timeout) {
  const auto& cpu = PolicyAccess::cpu(tiers_.policy);
  if (device.is_cuda() && (!cpu || cpu->pin_memory())) pins_for_ = device;
  if (const auto& nvme = PolicyAccess::nvme(tiers_.policy)) {
    swap_ = SwapFile::create(nvme->folder(), nvme->io());
  }
}

void Offloader::reserve(Tier tier, std::span<const std::int64_t> sizes, std::string_view purpose) {
  if (tier != Tier::kFile) return;
  std::int64_t total = 0;
  for (const std::int64_t bytes : sizes) total += extent_bytes(bytes);
  swap_->reserve(total, purpose);
}

Slab Offloader::allocate(Tier tier, std::int64_t numel, at::ScalarType dtype) {
  if (tier == Tier::kDevice) return {internal::allocate(numel, dtype, device_), tier};
  if (tier == Tier::kHost) return {allocate_pinned(numel, dtype, pins_for_), tier};
  return {swap_->allocate(numel * static_cast<std::int64_t>(c10::elementSize(dtype))),
          at::empty({1}, at::kByte), numel, dtype};
}

Slab Offloader::zeros(Tier tier, std::int64_t numel, at::ScalarType dtype) {
  Slab slab = allocate(tier, numel, dtype);
  if (tier != Tier::kFile) slab.memory().zero_();
  return slab;
}

void Offloader::load(Stream stream, const at::Tensor& into, const Slab& from) {
  prepare(stream, from.tier());
  if (from.tier() != Tier::kFile) {
    convert(into, from.memory(), /*non_blocking=*/stream != Stream::kCompute);
  } else if (into.is_cpu() || stream == Stream::kCompute) {
    read_file(stream, into, from);
  } else {
    cross_bus(
        stream, into, from, [&](const at::Tensor& piece, const Slab& part, const auto& pinned) {
          streams_.call_host(
              stream, [=, self = shared_from_this()] { self->read_file(stream, pinned, part); });
          piece.copy_(pinned, /*non_blocking=*/true);
        });
  }
}

void Offloader::store(Stream stream, const Slab& into, const at::Tensor& from, double scale,
                      bool adds) {
  prepare(stream, into.tier());
  const bool is_plain = !adds && scale == 1 && from.scalar_type() == into.dtype();
  if (into.tier() == Tier::kDevice) {
    combine(into.memory(), is_plain ? from : from.to(device_), scale, adds);
  } else if (into.tier() == Tier::kHost && is_plain) {
    into.memory().copy_(from, /*non_blocking=*/stream != Stream::kCompute);
  } else if (from.is_cpu() || stream == Stream::kCompute) {
    store_on_host(stream, into, from, scale, adds);
  } else {
    cross_bus(stream, from, into,
              [&](const at::Tensor& piece, const Slab& part, const auto& pinned) {
                pinned.copy_(piece, /*non_blocking=*/true);
                streams_.call_host(stream, [=, self = shared_from_this()] {
                  self->store_on_host(stream, part, pinned, scale, adds);
                });
              });
  }
}

void Offloader::read_file(Stream stream, const at::Tensor& into, const Slab& from) {
  if (into.is_cpu() && into.scalar_type() == from.dtype()) {
    conveyor(stream).transfer(IoCall::kRead, from, into);
    return;
  }
  const Job job = {{from, Access::kRead}};
  conveyor(stream).run({&job, 1}, [&](std::span<const Chunk> chunks) {
    const at::Tensor& part = chunks[0].tensors[0];
    convert(into.narrow(0, chunks[0].begin, part.numel()), part, /*non_blocking=*/false);
  });
}

void Offloader::store_on_host(Stream stream, const Slab& into, const at::Tensor& from, double scale,
                              bool adds) {
  if (into.tier() == Tier::kHost) {
    combine(into.memory(), from.cpu(), scale, adds);
  } else if (!adds && scale == 1 && from.scalar_type() == into.dtype() && from.is_cpu()) {
    conveyor(stream).transfer(IoCall::kWrite, into, from);
  } else {
    const Job job = {{into, adds ? Access::kUpdate : Access::kWrite}};
    conveyor(stream).run({&job, 1}, [&](std::span<const Chunk> chunks) {
      const at::Tensor& part = chunks[0].tensors[0];
      combine(part, from.narrow(0, chunks[0].begin, part.numel()).cpu(), scale, adds);
    });
  }
}

// One buffer is enough, as the stream's order keeps each piece from overwriting the last.
void Offloader::cross_bus(Stream stream, const at::Tensor& tensor, const Slab& slab,
                          VisitPiece visit) {
  at::Tensor& buffer = bus_buffers_[static_cast<std::size_t>(stream)];
  if (!buffer.defined()) {
    buffer = allocate_pinned(swap_ ? staging_share(stream) : kBusBufferBytes, at::kByte, device_);
    if (swap_) staging_bytes_ += buffer.numel();
  }
  // Whole pages of any dtype, so that no two pieces share one in a file.
  const std::int64_t most = buffer.numel() / tensor.element_size() / kIoAlignment * kIoAlignment;
  for (std::int64_t begin = 0; begin < tensor.numel(); begin += most) {
    const at::Tensor piece = tensor.slice(0, begin, begin + most);
    visit(piece, slab.narrow(begin, piece.numel()),
          buffer.narrow(0, 0, static_cast<std::int64_t>(piece.nbytes())).view(piece.scalar_type()));
  }
}

void Offloader::sweep(std::span<const Job> jobs, VisitChunks visit) {
  prepare(Stream::kCompute, tiers_.shards);
  const auto has = [&](Tier tier) {
    return std::ranges::any_of(jobs, [tier](const Job& job) {
      return std::ranges::any_of(job,
                                 [tier](const Operand& each) { return each.slab.tier() == tier; });
    });
  };
  if (has(Tier::kFile)) {
    conveyor(Stream::kCompute).run(jobs, visit);
  } else if (tiers_.shards == Tier::kDevice && has(Tier::kHost)) {
    DeviceConveyor(at::empty({kDeviceStagingBytes}, at::dtype(at::kByte).device(device_)), streams_)
        .run(jobs, visit);
  } else {
    std::vector<Chunk> chunks(jobs.size());
    for (std::size_t i = 0; i < jobs.size(); ++i) {
      chunks[i].job = i;
      for (const Operand& operand : jobs[i]) chunks[i].tensors.push_back(operand.slab.memory());
    }
    visit(chunks);
  }
}

void Offloader::sweep(const Slab& slab, Access access,
                      absl::FunctionRef<void(const at::Tensor&)> visit) {
  const Job job = {{slab, access}};
  sweep({&job, 1}, [&](std::span<const Chunk> chunks) { visit(chunks[0].tensors[0]); });
}

void Offloader::prepare(Stream stream, Tier tier) {
  if (stream == Stream::kCompute && tier != Tier::kDevice) streams_.drain();
}

// The step has half of the budget, and the fetch and store streams share the rest. With a GPU, each
// of those has a buffer for the bus beside its conveyor.
std::int64_t Offloader::staging_share(Stream stream) const {
  const std::int64_t budget = PolicyAccess::nvme(tiers_.policy)->host_budget_bytes();
  if (stream == Stream::kCompute) return budget / 2;
  return budget / (device_.is_cuda() ? 8 : 4);
}

FileConveyor& Offloader::conveyor(Stream stream) {
  std::unique_ptr<FileConveyor>& own = conveyors_[static_cast<std::size_t>(stream)];
  if (!own) {
    // Only the compute stream's exchanges data with a GPU.
    const std::optional<c10::Device> gpu = stream == Stream::kCompute ? pins_for_ : std::nullopt;
    // The disk is named before the ranks that wait for it time out.
    const std::chrono::milliseconds patience = timeout_ * 3 / 4;
    own = std::make_unique<FileConveyor>(allocate_pinned(staging_share(stream), at::kByte, gpu),
                                         PolicyAccess::nvme(tiers_.policy)->io(), patience);
    staging_bytes_ += staging_share(stream);
  }
  return *own;
}

}  // namespace lockstep::internal
