#include "lockstep/fsdp/engine/initial_values.h"

#include <algorithm>
#include <functional>
#include <string>
#include <utility>

#include "lockstep/collectives/network/wire.h"
#include "lockstep/fsdp/deferred/recorder.h"
#include "lockstep/fsdp/libtorch/checksum.h"
#include "lockstep/fsdp/transfer/redistribute.h"

namespace lockstep::internal {
namespace {

// Of how a rank has come by a parameter's values.
struct Fingerprint {
  std::uint64_t outline;
  std::uint64_t random_states;
};

constexpr std::uint64_t kDiffers = ~std::uint64_t{0};

std::string merge_fingerprints(std::string_view a, std::string_view b) {
  auto merged = decode<std::vector<Fingerprint>>(a);
  const auto others = decode<std::vector<Fingerprint>>(b);
  for (std::size_t i = 0; i < merged.size(); ++i) {
    if (merged[i].outline != others.at(i).outline) merged[i].outline = kDiffers;
    if (merged[i].random_states != others[i].random_states) merged[i].random_states = kDiffers;
  }
  return encode(merged);
}

at::Tensor stand_for_whole(const std::weak_ptr<PagedModel>& model, const Flat& flat,
                           const Parameter& parameter, int index) {
  const auto bytes =
      parameter.whole_size() * static_cast<std::int64_t>(c10::elementSize(flat.compute_dtype));
  return c10::make_intrusive<PagedStorage>(model, parameter.flat, bytes, flat.storage->device(),
                                           index)
      ->make_tensor(flat.compute_dtype, parameter.whole_shape, parameter.whole_strides, 0);
}

void reserve_shards(ModelContext& context) {
  std::vector<std::int64_t> sizes;
  for (const Flat& flat : context.layout.flats) {
    const auto bytes =
        static_cast<std::int64_t>(flat.owned.size() * c10::elementSize(flat.master_dtype));
    sizes.insert(sizes.end(), flat.trainable ? 2 : 1, bytes);
    if (flat.keeps_rounded_shard()) sizes.push_back(flat.owned.size() * 2);
  }
  context.offloader->reserve(
      context.settings.tiers.shards, sizes,
      "its shards and gradients (AdamW's state will take about as much again)");
}

}  // namespace

InitialValues::InitialValues(ModelContext& context, const std::weak_ptr<PagedModel>& model)
    : context_(context), origins_(context.layout.parameters.size()) {
  reserve_shards(context);
  for (int index = 0; index < context.layout.flat_count(); ++index) {
    Flat& flat = context.layout.flats[index];
    flat.storage = c10::make_intrusive<PagedStorage>(model, index, flat.bytes(flat.compute_dtype),
                                                     context.runtime.device());
    flat.storage->fp8 = flat.fp8;
    for (const int member : flat.parameters) {
      Parameter& parameter = context.layout.parameters[member];
      origins_[member].lineage = lineage_of(parameter.tensor);
      if (!origins_[member].lineage) origins_[member].values = parameter.tensor.variable_data();
      parameter.tensor.mutable_grad().reset();
      const at::Tensor box = flat.storage->make_tensor(
          flat.compute_dtype, parameter.box_shape, parameter.box_strides, parameter.range.begin);
      parameter.tensor.set_data(
          parameter.is_boxed() ? stand_for_whole(model, flat, parameter, member) : box);
      box.unsafeGetTensorImpl()->set_version_counter(
          parameter.tensor.unsafeGetTensorImpl()->version_counter());
      parameter.paged_box = parameter.is_boxed() ? box : parameter.tensor;
    }
  }
  if (context.runtime.size() > 1) compare_with_other_ranks();
}

bool InitialValues::fill_shards() {
  std::vector<int> now;
  for (const Flat& flat : context_.layout.flats) {
    for (const int parameter : flat.parameters) {
      const Origin& origin = origins_[parameter];
      if (!origin.is_alike || !origin.lineage || !origin.lineage->lineage.is_for_load())
        now.push_back(parameter);
    }
  }
  fill(now);
  for (Flat& flat : context_.layout.flats) allocate(flat);
  return now.size() < origins_.size();
}

void InitialValues::fill_rest(const std::vector<int>& loaded) {
  for (const int parameter : loaded) origins_[parameter].is_done = true;
  std::vector<int> rest = all_indices(context_.layout.parameter_count());
  std::erase_if(rest, [&](int parameter) { return origins_[parameter].is_done; });
  fill(rest);
}

void InitialValues::compare_with_other_ranks() {
  std::vector<Fingerprint> mine;
  for (const Origin& origin : origins_) {
    const std::hash<std::string> hash;
    mine.push_back(origin.lineage ? Fingerprint{hash(outline_of(*origin.lineage)),
                                                hash(encode(random_states_of(*origin.lineage)))}
                                  : Fingerprint{checksum_of(origin.values), 0});
  }
  Channel& channel = context_.runtime.channel();
  const auto all = decode<std::vector<Fingerprint>>(
      channel.fold(encode(mine), merge_fingerprints, "fully_shard"));

  std::vector<LineageInput*> reseeded;
  std::vector<std::vector<std::string>> states;
  for (std::size_t i = 0; i < origins_.size(); ++i) {
    origins_[i].is_alike = all[i].outline != kDiffers;
    if (!origins_[i].is_alike || all[i].random_states != kDiffers) continue;
    reseeded.push_back(&*origins_[i].lineage);
    states.push_back(random_states_of(*reseeded.back()));
  }
  if (reseeded.empty()) return;
  states = decode<decltype(states)>(
      channel.any(channel.rank() == 0 ? encode(states) : "", "fully_shard"));
  for (std::size_t i = 0; i < reseeded.size(); ++i)
    *reseeded[i] = with_random_states(*reseeded[i], states[i]);
}

void InitialValues::fill(const std::vector<int>& parameters) {
  const Runtime& runtime = context_.runtime;
  std::vector<int> batch;
  std::vector<int> builders;
  std::size_t dealt = 0;
  const Axis& pipeline = context_.settings.pipeline;
  std::vector<std::vector<int>> by_stage(pipeline.size());
  for (int rank = 0; rank < runtime.size(); ++rank)
    by_stage[pipeline.coordinate(rank)].push_back(rank);
  for (const int parameter : parameters) {
    if (origins_[parameter].is_alike && !origins_[parameter].lineage) {
      const Part whole{{}, {0, context_.layout.parameters[parameter].whole_size()}};
      store(parameter, whole.extract(context_.layout.part_of(parameter, runtime.rank()),
                                     take_elements(parameter)));
      continue;
    }
    // A stage builds its own parameters.
    const int stage = context_.layout.unit_of(parameter).stages.front();
    const int builder =
        origins_[parameter].is_alike ? by_stage[stage][dealt++ % by_stage[stage].size()] : 0;
    if (std::ranges::count(builders, builder) > 0)
      build_and_send(std::exchange(batch, {}), std::exchange(builders, {}));
    batch.push_back(parameter);
    builders.push_back(builder);
  }
  if (!batch.empty()) build_and_send(batch, builders);
}

void InitialValues::build_and_send(const std::vector<int>& parameters,
                                   const std::vector<int>& builders) {
  Runtime& runtime = context_.runtime;
  const Layout& layout = context_.layout;
  std::vector<Transfer> transfers;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const int parameter = parameters[i];
    // Now, so that all ranks build at once.
    at::Tensor built = builders[i] == runtime.rank() ? take_elements(parameter) : at::Tensor();
    transfers.push_back({{{builders[i], {{}, {0, layout.parameters[parameter].whole_size()}}}},
                         [&layout, parameter](int rank) { return layout.part_of(parameter, rank); },
                         layout.flat_of(parameter).master_dtype,
                         [built = std::move(built)] { return built; }});
  }
  redistribute(runtime, runtime.transport(), transfers,
               [&](std::size_t i, const at::Tensor& owned) { store(parameters[i], owned); });
}

at::Tensor InitialValues::take_elements(int parameter) {
  Origin& origin = origins_[parameter];
  return context_.layout.parameters[parameter].elements_of(
      origin.lineage ? replay(*origin.lineage) : std::exchange(origin.values, {}));
}

void InitialValues::store(int parameter, const at::Tensor& owned) {
  origins_[parameter] = {};
  origins_[parameter].is_done = true;
  allocate(context_.layout.flats[context_.layout.parameters[parameter].flat]);
  const Slab shard = context_.layout.shard_of(parameter);
  if (shard.numel() == 0) return;
  context_.streams.run(Stream::kCompute, "fill shard", {.writes = {shard.use()}}, [&] {
    context_.offloader->store(Stream::kCompute, shard, owned.to(shard.dtype()));
  });
}

// As late as can be, since the module's own values may fill the device.
void InitialValues::allocate(Flat& flat) {
  if (!flat.shard.defined())
    flat.shard = context_.offloader->zeros(flat.tier, flat.owned.size(), flat.master_dtype);
  if (!flat.keeps_rounded_shard() || flat.rounded_shard.defined()) return;
  flat.rounded_shard =
      context_.offloader->allocate(flat.tier, flat.owned.size(), flat.compute_dtype);
}

}  // namespace lockstep::internal
