#include "lockstep/fsdp/transfer/assemble.h"

#include <ATen/ops/empty.h>

namespace lockstep::internal {
namespace {

at::Tensor copy_to_device(ModelContext& context, const Slab& slab) {
  at::Tensor values =
      at::empty({slab.numel()}, at::dtype(slab.dtype()).device(context.runtime.device()));
  if (slab.numel() == 0) return values;
  context.streams.run(Stream::kCompute, "assemble", {.reads = {slab.use()}, .writes = {values}},
                      [&] { context.offloader->load(Stream::kCompute, values, slab); });
  return values;
}

}  // namespace

Transfer from_shards(ModelContext& context, int parameter, const Slab& owned, const Range& range,
                     std::optional<int> receiver) {
  const Part wanted{{}, range};
  Transfer transfer{
      .sources = {},
      .wanted_by = [wanted, receiver](
                       int rank) { return rank == receiver.value_or(rank) ? wanted : Part(); },
      .dtype = owned.dtype()};
  const bool is_boxed = context.layout.parameters[parameter].is_boxed();
  for (int member = 0; member < std::ssize(context.copy_ranks); ++member) {
    const int rank = context.copy_ranks[member];
    // Teammates have the same elements of what is not cut, and stages of what is tied.
    if (!is_boxed && context.settings.tensor.coordinate(rank) != 0) continue;
    if (context.settings.pipeline.coordinate(rank) !=
        context.layout.unit_of(parameter).stages.front())
      continue;
    const Part theirs = context.layout.part_of(parameter, rank);
    const Part sent = theirs.overlap(wanted);
    if (sent.size() == 0) continue;
    transfer.sources.push_back({member, sent});
    if (rank != context.runtime.rank()) continue;
    transfer.give = [&context, slab = owned.narrow(theirs.count_before(sent), sent.size())] {
      return copy_to_device(context, slab);
    };
  }
  return transfer;
}

at::Tensor assemble(ModelContext& context, int parameter, const Slab& owned) {
  const Parameter& whole = context.layout.parameters[parameter];
  const Transfer transfer =
      from_shards(context, parameter, owned, {0, whole.whole_size()}, std::nullopt);
  return whole.in_whole_shape(redistribute(context.runtime, context.copy_group, transfer));
}

at::Tensor assemble_range(ModelContext& context, const Flat& flat, const Range& range) {
  Transfer transfer{.sources = {},
                    .wanted_by = [&](int /*rank*/) { return Part{{}, range}; },
                    .dtype = flat.master_dtype};
  const Settings& settings = context.settings;
  const std::int64_t share = context.layout.share_of(flat);
  const int first = context.layout.units[flat.unit].stages.front() * settings.shard.size();
  for (std::int64_t owner = range.begin / share; owner * share < range.end; ++owner) {
    transfer.sources.push_back({first + static_cast<int>(owner),
                                {{}, range.within({owner * share, (owner + 1) * share})}});
  }
  transfer.give = [&] { return copy_to_device(context, range.view(flat.shard, flat.owned)); };
  return redistribute(
      context.runtime,
      context.runtime.group(ranks_along(settings.rank, {settings.pipeline, settings.shard})),
      transfer);
}

}  // namespace lockstep::internal
