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

Offloader::Offloader(Tiers tiers, Streams& streams, c10::Device device)
    : tiers_(std::move(tiers)), streams_(streams), device_(device), pins_(device.is_cuda()) {
  if (const auto& cpu = PolicyAccess::cpu(tiers_.policy)) pins_ &= cpu->pin_memory();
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
  if (tier == Tier::kHost) return {allocate_pinned(numel, dtype, pins_), tier};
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
  } else if (into.is_cpu() && into.scalar_type() == from.dtype()) {
    conveyor(stream).transfer(IoCall::kRead, from, into);
  } else {
    const Job job = {{from, Access::kRead}};
    conveyor(stream).run({&job, 1}, [&](std::span<const Chunk> chunks) {
      const at::Tensor& part = chunks[0].tensors[0];
      convert(into.narrow(0, chunks[0].begin, part.numel()), part, /*non_blocking=*/false);
    });
  }
}

void Offloader::store(Stream stream, const Slab& into, const at::Tensor& from, double scale,
                      bool adds) {
  prepare(stream, into.tier());
  const bool is_plain = !adds && scale == 1 && from.scalar_type() == into.dtype();
  const bool non_blocking = stream != Stream::kCompute;
  if (into.tier() == Tier::kDevice) {
    combine(into.memory(), is_plain ? from : from.to(device_), scale, adds);
  } else if (into.tier() == Tier::kHost) {
    // The arithmetic is the device's, so that the host need not wait for it.
    at::Tensor result = from;
    if (!is_plain) {
      result = at::empty({from.numel()}, from.options().dtype(into.dtype()));
      if (adds) result.copy_(into.memory(), non_blocking);
      combine(result, from, scale, adds);
    }
    into.memory().copy_(result, non_blocking);
  } else if (is_plain && from.is_cpu()) {
    conveyor(stream).transfer(IoCall::kWrite, into, from);
  } else {
    const Job job = {{into, adds ? Access::kUpdate : Access::kWrite}};
    conveyor(stream).run({&job, 1}, [&](std::span<const Chunk> chunks) {
      const at::Tensor& part = chunks[0].tensors[0];
      const at::Tensor source = from.narrow(0, chunks[0].begin, part.numel());
      combine(part, is_plain ? source : source.cpu(), scale, adds);
    });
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

// The step has half of the budget, and the fetch and store streams share the rest.
FileConveyor& Offloader::conveyor(Stream stream) {
  std::unique_ptr<FileConveyor>& own = conveyors_[static_cast<std::size_t>(stream)];
  if (!own) {
    const auto& nvme = *PolicyAccess::nvme(tiers_.policy);
    const std::int64_t bytes = nvme.host_budget_bytes() / (stream == Stream::kCompute ? 2 : 4);
    own = std::make_unique<FileConveyor>(allocate_pinned(bytes, at::kByte, pins_), nvme.io());
    staging_bytes_ += bytes;
  }
  return *own;
}

}  // namespace lockstep::internal
