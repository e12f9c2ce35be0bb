#include "lockstep/fsdp/shard_io.h"

#include <ATen/ops/empty.h>

#include "lockstep/fsdp/recorder.h"
#include "lockstep/kernels/kernels.h"
#include "lockstep/offload/memory.h"

namespace lockstep::internal {

void take_over_parameters(ModelContext& context, const std::weak_ptr<Engine>& engine) {
  const c10::Device device = context.runtime.device();
  Offloader& offloader = *context.offloader;
  std::vector<std::int64_t> sizes;
  for (const Flat& flat : context.layout.flats) {
    const auto bytes =
        static_cast<std::int64_t>(flat.owned.size() * c10::elementSize(flat.master_dtype));
    sizes.insert(sizes.end(), flat.trainable ? 2 : 1, bytes);
    if (flat.keeps_rounded_shard()) sizes.push_back(flat.owned.size() * 2);
  }
  offloader.reserve(offloader.tiers().shards, sizes,
                    "its shards and gradients (AdamW's state will take about as much again)");
  for (int index = 0; index < context.layout.flat_count(); ++index) {
    Flat& flat = context.layout.flats[index];
    const bool is_source = context.runtime.rank() == 0;
    const at::Tensor whole = allocate(flat.numel, flat.master_dtype, device);
    if (is_source) whole.zero_();
    flat.storage =
        c10::make_intrusive<PagedStorage>(engine, index, flat.bytes(flat.compute_dtype), device);
    for (const int member : flat.parameters) {
      const Parameter& parameter = context.layout.parameters[member];
      if (is_source) {
        materialize(parameter.tensor);
        parameter.in(whole).copy_(parameter.tensor);
      }
      parameter.tensor.mutable_grad().reset();
      parameter.tensor.set_data(flat.storage->make_tensor(
          flat.compute_dtype, parameter.tensor.sizes(), parameter.strides, parameter.range.begin));
    }
    broadcast(context.runtime, whole, 0);
    flat.shard = offloader.allocate(flat.tier, flat.owned.size(), flat.master_dtype);
    if (flat.keeps_rounded_shard()) {
      flat.rounded_shard = offloader.allocate(flat.tier, flat.owned.size(), flat.compute_dtype);
    }
    store_in_shard(context, flat, {0, flat.numel}, whole);
  }
  // NCCL connects ranks for a kind of collective at its first use. A save broadcasts within the
  // group, and must not be what runs out of memory.
  if (context.shard_group.pairs_take_memory() && !context.layout.flats.empty()) {
    const Flat& flat = context.layout.flats.front();
    assemble(context, flat, flat.shard, flat.owned, {0, 1});
  }
}

void store_in_shard(ModelContext& context, const Flat& flat, const Range& range,
                    const at::Tensor& values) {
  for (const Slab& shard : {flat.shard, flat.rounded_shard}) {
    if (!shard.defined()) continue;
    context.streams.run(Stream::kCompute, "fill shard",
                        {.reads = {values}, .writes = {shard.use()}}, [&] {
                          context.offloader->store(Stream::kCompute, range.view(shard, flat.owned),
                                                   flat.owned.view(values, range));
                        });
  }
}

void round_shard(ModelContext& context, const Flat& flat) {
  if (!flat.keeps_rounded_shard()) return;
  const Job job = {{flat.shard, Access::kRead}, {flat.rounded_shard, Access::kWrite}};
  const Uses uses{.reads = {flat.shard.use()}, .writes = {flat.rounded_shard.use()}};
  context.streams.run(Stream::kCompute, "round", uses, [&] {
    context.offloader->sweep({&job, 1}, [](std::span<const Chunk> chunks) {
      kernels::cast(chunks[0].tensors[1], chunks[0].tensors[0]);
    });
  });
}

at::Tensor assemble(ModelContext& context, const Flat& flat, const Slab& mine, const Range& held,
                    const Range& range) {
  at::Tensor values =
      at::empty({range.size()}, at::dtype(mine.dtype()).device(context.runtime.device()));
  context.streams.run(
      Stream::kCompute, "assemble", {.reads = {mine.use()}, .writes = {values}}, [&] {
        context.offloader->load(Stream::kCompute, held.view(values, range), range.view(mine, held));
      });
  const std::int64_t share = flat.owned.size();
  context.runtime.communicate(
      "assemble", values, [&group = context.shard_group, values, range, share](Stream stream) {
        for (std::int64_t owner = range.begin / share; owner * share < range.end; ++owner) {
          const Range theirs{owner * share, (owner + 1) * share};
          group.broadcast(stream, theirs.view(values, range), static_cast<int>(owner));
        }
      });
  return values;
}

void broadcast(Runtime& runtime, const at::Tensor& tensor, int root) {
  runtime.communicate("broadcast", tensor,
                      [&world = runtime.transport(), tensor, root](Stream stream) {
                        world.broadcast(stream, tensor.view(-1), root);
                      });
}

}  // namespace lockstep::internal
