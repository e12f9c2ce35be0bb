#include "lockstep/fsdp/paging/gatherer.h"

#include <utility>

#include "lockstep/fsdp/layout/group_view.h"
#include "lockstep/fsdp/paging/common_flats.h"
#include "lockstep/offload/memory.h"

namespace lockstep::internal {
namespace {

void gather(Transport& group, const at::Tensor& whole, const CustomCollective& custom) {
  if (custom) {
    custom(whole, GroupView(group, Stream::kGather));
  } else {
    group.all_gather(Stream::kGather, whole);
  }
}

}  // namespace

Gatherer::Gatherer(ModelContext& context)
    : context_(context),
      common_(make_common_flats(context)),
      resharded_(context.layout.flats.size()),
      in_fp8_(context.layout.flats.size()) {
  for (int index = 0; index < context.layout.flat_count(); ++index) {
    const Flat& flat = context.layout.flats[index];
    if (flat.fp8 == Fp8Scaling::kPerTensor && communicates(flat.unit) &&
        !context.settings.all_gather)
      in_fp8_[index] = std::make_shared<Fp8Gather>(context.layout, flat, context.runtime.device());
    const std::vector<int>& ranks = context.settings.units[flat.unit].reshard_ranks;
    if (ranks.empty() || !context.layout.units[flat.unit].is_here) continue;
    Transport& group = context.runtime.group(ranks);
    resharded_[index] = {
        &group, allocate(flat.numel / group.size(), flat.compute_dtype, context.runtime.device())};
  }
}

at::Tensor Gatherer::launch(int index) {
  const Flat& flat = context_.layout.flats[index];
  if (flat.is_its_own_shard()) return flat.sent_shard().memory();
  if (common_[index].defined()) return await_owners(index);
  const Resharded small = resharded_[index];
  resharded_[index].valid = small.group != nullptr;
  Streams& streams = context_.streams;
  Transport& group = small.valid ? *small.group : context_.shard_group(index);
  const Slab source = small.valid ? Slab(small.part, Tier::kDevice) : flat.sent_shard();
  const Stream filler = source.tier() == Tier::kDevice ? Stream::kGather : Stream::kFetch;
  at::Tensor whole = context_.pool.acquire(flat.numel, flat.compute_dtype, filler);
  const at::Tensor mine = group.part(whole, group.rank());
  const auto fill = [offloader = context_.offloader, filler, mine, source] {
    offloader->load(filler, mine, source);
  };
  Uses uses{.writes = {whole}};
  if (small.group != nullptr) uses.writes.push_back(small.part);
  streams.wait(filler, shards_written_, Edge::kShardWritten);
  if (filler == Stream::kFetch) {
    streams.run(filler, "fetch", {.reads = {source.use()}, .writes = {mine}}, fill);
    streams.follow(Stream::kGather, filler, Edge::kFetched);
  } else {
    uses.reads.push_back(source.use());
  }
  const CustomCollective& custom = context_.settings.all_gather;
  // A transport may fill this rank's part in the pass that sends it.
  const bool sends_source =
      filler == Stream::kGather && !custom && source.dtype() == flat.compute_dtype;
  const std::shared_ptr<const Fp8Gather> fp8 = in_fp8_[index];
  const bool measures = fp8 && measured_.insert(index).second;
  streams.run(
      Stream::kGather, "gather", uses,
      [&group, whole, mine, small, source, sends_source, fill, filler, custom, fp8, measures] {
        if (filler == Stream::kGather && !sends_source) fill();
        if (fp8) {
          fp8->run(group, whole, sends_source ? source.memory() : mine, measures);
        } else if (sends_source) {
          group.all_gather_from(Stream::kGather, whole, source.memory());
        } else {
          gather(group, whole, custom);
        }
        if (small.group != nullptr && !small.valid) {
          small.part.copy_(small.group->part(whole, small.group->rank()));
        }
      });
  if (communicates(flat.unit)) {
    ++context_.counters.gathers;
    context_.counters.gather_traffic_bytes += flat.bytes(fp8 ? at::kByte : flat.compute_dtype);
  }
  return whole;
}

// Shards change only in meetings, when no rank reads them. So it is enough to know that each owner
// has got past its last change.
at::Tensor Gatherer::await_owners(int index) {
  Transport& group = context_.shard_group(index);
  context_.streams.wait(Stream::kGather, shards_written_, Edge::kShardWritten);
  const Flat& flat = context_.layout.flats[index];
  context_.streams.run(Stream::kGather, "gather", {.reads = {flat.sent_shard().use()}}, [&group] {
    group.all_gather(Stream::kGather, allocate(group.size(), at::kByte, c10::kCPU).zero_());
  });
  ++context_.counters.gathers;
  context_.counters.gather_traffic_bytes += flat.bytes(flat.compute_dtype);
  return common_[index];
}

at::Tensor Gatherer::make_private(int index, const at::Tensor& whole) {
  if (!is_common(index, whole)) return whole;
  at::Tensor copy = context_.pool.acquire(whole.numel(), whole.scalar_type(), Stream::kCompute);
  context_.streams.run(Stream::kCompute, "copy", {.reads = {whole}, .writes = {copy}},
                       [&] { copy.copy_(whole); });
  return copy;
}

void Gatherer::release(int index, const at::Tensor& whole, Stream stream, const Event& last_use) {
  if (!context_.layout.flats[index].is_its_own_shard() && !is_common(index, whole))
    context_.pool.release(whole, stream, last_use);
}

void Gatherer::begin_update() {
  context_.streams.follow(Stream::kCompute, Stream::kGather, Edge::kShardRead);
  for (Resharded& resharded : resharded_) resharded.valid = false;
  measured_.clear();
}

void Gatherer::end_update() { shards_written_ = context_.streams.record(Stream::kCompute); }

std::int64_t Gatherer::resharded_bytes() const {
  std::size_t bytes = 0;
  for (const Resharded& resharded : resharded_) {
    if (resharded.group != nullptr) bytes += resharded.part.nbytes();
  }
  return static_cast<std::int64_t>(bytes);
}

}  // namespace lockstep::internal
