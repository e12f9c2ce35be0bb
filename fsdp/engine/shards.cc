#include "lockstep/fsdp/engine/shards.h"

#include <ATen/ops/empty.h>
#include <algorithm>
#include <exception>

#include "absl/strings/str_cat.h"
#include "lockstep/collectives/network/wire.h"
#include "lockstep/fsdp/transfer/assemble.h"
#include "lockstep/fsdp/transfer/redistribute.h"
#include "lockstep/kernels/kernels.h"

namespace lockstep::internal {

void Shards::take_from_module(const std::weak_ptr<PagedModel>& model) {
  context_.awaits_load = initial_.emplace(context_, model).fill_shards();
  if (!context_.awaits_load) {
    initial_.reset();
    for (const Flat& flat : context_.layout.flats) round(flat);
  }
  pager_.end_update();

  // NCCL connects ranks for a kind of collective at its first use. Saves and loads broadcast, and
  // must not be what runs out of memory.
  Runtime& runtime = context_.runtime;
  for (Transport* group : {&context_.copy_group, &runtime.transport()}) {
    if (group->pairs_take_memory())
      broadcast(runtime, *group, at::empty({1}, runtime.device()).zero_(), 0);
  }
}

at::Tensor Shards::copy(int parameter) {
  context_.require_values();
  if (context_.copy_group.size() == 1) return serve_copy(parameter);
  at::Tensor values;
  context_.runtime.sequencer().request(
      context_.request(Action::kCopyMaster, parameter, context_.layout.flat_of(parameter).unit,
                       Direction::kForward),
      [&] { values = serve_copy(parameter); });
  return values;
}

at::Tensor Shards::serve_copy(int parameter) {
  return assemble(context_, parameter, context_.layout.shard_of(parameter));
}

at::Tensor Shards::read(int flat, const Range& range) {
  context_.require_values();
  at::Tensor values;
  context_.runtime.sequencer().meet(
      meeting(Call::kRead, flat, range), kUnknownSite, [&](const Attendance& /*attendance*/) {
        values = assemble_range(context_, context_.layout.flats[flat], range);
      });
  return values;
}

void Shards::write(int flat, const Range& range, const at::Tensor& values) {
  context_.runtime.sequencer().meet(
      meeting(Call::kWrite, flat, range), kUnknownSite,
      [&](const Attendance& attendance) { store(flat, range, values, attendance.active); });
}

void Shards::write_spread(int parameter, const at::Tensor& whole) {
  const std::string description =
      absl::StrCat("a write to '", context_.layout.parameters[parameter].name, "'");
  context_.runtime.sequencer().meet(
      context_.meeting(Call::kWriteSpread, description, parameter), kUnknownSite,
      [&](const Attendance& attendance) { store_spread(parameter, whole, attendance.active); });
}

void Shards::attend(const Meeting& meeting, const Attendance& attendance) {
  if (static_cast<Call>(meeting.kind) == Call::kWriteSpread) {
    store_spread(decode<int>(meeting.arguments), {}, attendance.active);
    return;
  }
  int index = 0;
  Range range;
  WireReader(meeting.arguments).read(index, range);
  const Flat& flat = context_.layout.flats.at(index);
  if (static_cast<Call>(meeting.kind) == Call::kRead) {
    assemble_range(context_, flat, range);
  } else {
    store(index, range,
          at::empty({range.size()}, at::dtype(flat.master_dtype).device(context_.runtime.device())),
          attendance.active);
  }
}

void Shards::change(const char* label, const Uses& uses, const std::vector<int>& to_round,
                    absl::FunctionRef<void()> write) {
  ++change_count_;
  before_change_();
  pager_.evict_all();
  pager_.begin_update();
  // Also if `write` stops halfway, operators must read what the shards now have.
  std::exception_ptr error;
  try {
    context_.streams.run(Stream::kCompute, label, uses, [&] { write(); });
  } catch (...) {
    error = std::current_exception();
  }
  for (const int flat : to_round) round(context_.layout.flats[flat]);
  pager_.end_update();
  if (error) std::rethrow_exception(error);
}

void Shards::load(const std::vector<int>& parameters, absl::FunctionRef<void()> write) {
  const Layout& layout = context_.layout;
  Uses uses;
  for (const Flat& flat : layout.flats) uses.writes.push_back(flat.shard.use());
  for (const Parameter& parameter : layout.parameters)
    parameter.tensor.unsafeGetTensorImpl()->bump_version();
  change("load", uses, all_indices(layout.flat_count()), [&] {
    write();
    if (initial_) initial_->fill_rest(parameters);
  });
  initial_.reset();
  context_.awaits_load = false;
}

Meeting Shards::meeting(Call call, int flat, const Range& range) const {
  const Parameter& parameter =
      context_.layout.parameters[context_.layout.parameter_at(flat, range.begin)];
  return context_.meeting(
      call,
      absl::StrCat("a write to '", parameter.name, "'[", range.begin - parameter.range.begin, ":",
                   range.end - parameter.range.begin, "]"),
      flat, range);
}

void Shards::store(int index, const Range& range, const at::Tensor& values, const RankSet& active) {
  const Settings& settings = context_.settings;
  // The first active rank that has the same box gives the values. All want the whole range, for
  // their gathered copies.
  const bool is_cut =
      context_.layout.parameters[context_.layout.parameter_at(index, range.begin)].cut.has_value();
  std::vector<int> alike = ranks_along(
      settings.rank,
      {settings.pipeline, settings.replicate, settings.shard, is_cut ? Axis() : settings.tensor});
  std::ranges::sort(alike);
  const auto first = std::ranges::find_if(alike, [&](int rank) { return active.contains(rank); });
  broadcast(context_.runtime, context_.runtime.group(alike), values,
            static_cast<int>(first - alike.begin()));

  keep(index, range, values);
}

void Shards::store_spread(int parameter, const at::Tensor& whole, const RankSet& active) {
  const Parameter& shapes = context_.layout.parameters[parameter];
  const Axis& expert = context_.settings.expert;
  const Range all{0, shapes.whole_size()};
  const Transfer transfer{
      .sources = {{active.list().front(), {{}, all}}},
      .wanted_by =
          [&](int rank) { return Part{shapes.box(expert.coordinate(rank), expert.size()), all}; },
      .dtype = context_.layout.flat_of(parameter).master_dtype,
      .give = [&] { return shapes.elements_of(whole); }};
  keep(shapes.flat, shapes.range,
       redistribute(context_.runtime, context_.runtime.transport(), transfer));
}

void Shards::keep(int index, const Range& range, const at::Tensor& values) {
  ++change_count_;
  before_change_();
  const Flat& flat = context_.layout.flats[index];
  // This comes first, as the gathered copy may be the shard itself, and is checked for stray
  // writes.
  pager_.patch(index, range, values);
  pager_.begin_update();
  for (const Slab& shard : {flat.shard, flat.rounded_shard}) {
    if (!shard.defined()) continue;
    context_.streams.run(
        Stream::kCompute, "fill shard", {.reads = {values}, .writes = {shard.use()}}, [&] {
          context_.offloader->store(Stream::kCompute, range.view(shard, flat.owned),
                                    flat.owned.view(values, range));
        });
  }
  pager_.end_update();
}

void Shards::round(const Flat& flat) {
  if (!flat.keeps_rounded_shard()) return;
  const Job job = {{flat.shard, Access::kRead}, {flat.rounded_shard, Access::kWrite}};
  const Uses uses{.reads = {flat.shard.use()}, .writes = {flat.rounded_shard.use()}};
  context_.streams.run(Stream::kCompute, "round", uses, [&] {
    context_.offloader->sweep({&job, 1}, [](std::span<const Chunk> chunks) {
      kernels::cast(chunks[0].tensors[1], chunks[0].tensors[0]);
    });
  });
}

}  // namespace lockstep::internal
