#include "lockstep/fsdp/paging/common_flats.h"

#include <ATen/ops/from_blob.h>

#include "lockstep/collectives/transport/shared_segment.h"
#include "lockstep/offload/memory.h"

namespace lockstep::internal {
namespace {

// A smaller flat's copy stays in the processor's cache, and costs next to nothing.
constexpr std::int64_t kLeastBytes = 1 << 20;

// The same on every rank.
bool can_be_common(const ModelContext& context, int index) {
  const Flat& flat = context.layout.flats[index];
  const Transport& group = context.shard_group(index);
  const bool shares_memory = group.shares_memory() && context.runtime.device().is_cpu();
  return shares_memory && group.size() == context.runtime.size() && flat.tier == Tier::kDevice &&
         (flat.compute_dtype == flat.master_dtype || flat.keeps_rounded_shard()) && !flat.fp8 &&
         !context.settings.all_gather && context.settings.units[flat.unit].reshard_ranks.empty() &&
         flat.bytes(flat.compute_dtype) >= kLeastBytes;
}

}  // namespace

std::vector<at::Tensor> make_common_flats(ModelContext& context) {
  std::vector<Flat>& flats = context.layout.flats;
  std::vector<std::size_t> offsets{0};
  for (int index = 0; index < std::ssize(flats); ++index) {
    const std::size_t bytes =
        can_be_common(context, index) ? flats[index].bytes(flats[index].compute_dtype) : 0;
    offsets.push_back(offsets.back() + ((bytes + kPageBytes - 1) / kPageBytes * kPageBytes));
  }
  std::vector<at::Tensor> wholes(flats.size());
  if (offsets.back() == 0) return wholes;
  // Shared memory is taken at once, and too much of it would have the kernel kill some process.
  Channel& channel = context.runtime.channel();
  const bool fits = has_room(static_cast<std::int64_t>(offsets.back()), c10::kCPU, 1);
  if (!channel.any(fits ? "" : "full", "fully_shard").empty()) return wholes;
  const SharedSegment segment = share_memory(channel, /*first=*/0, offsets.back(), "fully_shard");
  const std::shared_ptr<std::byte>& memory = segment.memory;
  if (!memory && context.runtime.rank() == 0) {
    TORCH_WARN("gathers will copy shards, which is slower than sharing them, since ",
               segment.why_none);
  }
  for (int index = 0; memory && index < std::ssize(flats); ++index) {
    if (offsets[index + 1] == offsets[index]) continue;
    Flat& flat = flats[index];
    const auto view = [&](const Range& range) {
      return at::from_blob(
          memory.get() + offsets[index] + (range.begin * c10::elementSize(flat.compute_dtype)),
          {range.size()}, [memory](void* /*data*/) {}, at::dtype(flat.compute_dtype));
    };
    wholes[index] = view({0, flat.numel});
    (flat.keeps_rounded_shard() ? flat.rounded_shard : flat.shard) =
        Slab(view(flat.owned), Tier::kDevice);
  }
  return wholes;
}

}  // namespace lockstep::internal
