#include "lockstep/fsdp/pager.h"

#include <algorithm>
#include <utility>

#include "lockstep/collectives/error.h"

namespace lockstep::internal {
namespace {

// The root unit is used at both ends of a pass, so it stays.
std::vector<Residency::UnitTraits> unit_traits(const Layout& layout) {
  std::vector<Residency::UnitTraits> traits;
  traits.reserve(layout.units.size());
  for (int unit = 0; unit < layout.unit_count(); ++unit) {
    traits.push_back({layout.units[unit].bytes, /*kept=*/unit == kRootUnit});
  }
  return traits;
}

}  // namespace

Pager::Pager(ModelContext& context, std::optional<std::int64_t> budget)
    : context_(context),
      residency_(unit_traits(context.layout), budget),
      units_(context.layout.units.size()),
      wholes_(context.layout.flats.size()) {}

void Pager::unpin(int unit) {
  if (!residency_.unpin(unit) || !is_open(unit)) return;
  if (context_.streams.is_checked()) {
    Uses uses;
    for (const int flat : context_.layout.units[unit].flats) uses.reads.push_back(wholes_[flat]);
    context_.streams.note("operator", uses);
  }
  set_open(unit, false);
}

void Pager::make_ready(std::span<const int> units, std::optional<Direction> direction) {
  for (const int unit : units) {
    if (residency_.is_resident(unit)) continue;
    gather(unit, direction.value_or(Direction::kForward), residency_.make_room(unit));
  }
  // The prefetch starts before the wait below, which on a CPU blocks this thread.
  std::optional<Residency::Visit> next;
  if (direction) {
    for (const int unit : units) {
      if (const auto follower = residency_.visit({*direction, unit})) next = follower;
    }
  }
  if (next) {
    if (const Residency::Room room = residency_.make_room(next->unit); room.fits) {
      gather(next->unit, next->direction, room);
      ++context_.counters.prefetches;
    }
  }
  for (const int unit : units) {
    await(unit);
    set_open(unit, true);
  }
}

void Pager::serve(int unit) {
  // Even a resident copy cannot receive the others' shards, as operators may be reading it.
  for (const int flat : context_.layout.units[unit].flats) {
    const at::Tensor scratch = launch_gather(context_.layout.flats[flat]);
    context_.pool.release(scratch, Stream::kGather, context_.streams.record(Stream::kGather));
  }
}

void Pager::evict(int unit) {
  if (!residency_.is_resident(unit) || residency_.is_pinned(unit)) return;
  const UnitState state = std::exchange(units_[unit], {});
  const Stream last_user = state.awaited ? Stream::kCompute : Stream::kGather;
  const Event last_use = state.awaited ? context_.streams.record(last_user) : state.gathered;
  for (const int flat : context_.layout.units[unit].flats) {
    context_.layout.flats[flat].storage->point_at({});
    context_.pool.release(std::exchange(wholes_[flat], {}), last_user, last_use);
  }
  residency_.remove(unit);
}

void Pager::evict_over_budget() {
  const std::vector<int> victims = residency_.make_room(std::nullopt).victims;
  for (const int victim : victims) evict(victim);
  // One operator over a unit too many will come again, but a whole model should not stay allocated.
  if (victims.size() > 1) context_.pool.trim();
}

void Pager::end_pass() {
  for (int unit = 0; unit < context_.layout.unit_count(); ++unit) evict(unit);
  residency_.end_pass();
}

void Pager::begin_update() {
  context_.streams.follow(Stream::kCompute, Stream::kGather, Edge::kShardRead);
}

void Pager::end_update() { shards_written_ = context_.streams.record(Stream::kCompute); }

void Pager::check_unpinned() const {
  if (residency_.has_pins()) {
    throw Error("an optimizer cannot step while an unshard() scope of its model is alive");
  }
}

void Pager::patch(int flat, const Range& range, const at::Tensor& values) {
  if (!wholes_[flat].defined()) return;
  const int unit = context_.layout.flats[flat].unit;
  await(unit);
  check_seal(unit);
  const at::Tensor target = wholes_[flat].narrow(0, range.begin, range.size());
  context_.streams.run(Stream::kCompute, "patch", {.reads = {values}, .writes = {target}},
                       [&] { target.copy_(values); });
  if (units_[unit].seals > 0) units_[unit].checksum = checksum(unit);
}

void Pager::seal(int unit) {
  if (units_[unit].seals++ == 0) units_[unit].checksum = checksum(unit);
}

void Pager::unseal(int unit) {
  check_seal(unit);
  --units_[unit].seals;
}

std::int64_t Pager::checksum(int unit) const {
  std::uint64_t sum = 0;
  for (const int flat : context_.layout.units[unit].flats) {
    sum += wholes_[flat].view(at::kLong).sum().item<std::int64_t>();
  }
  return static_cast<std::int64_t>(sum);
}

void Pager::check_seal(int unit) const {
  if (units_[unit].seals == 0 || checksum(unit) == units_[unit].checksum) return;
  throw Error(
      "a parameter in " + context_.layout.units[unit].name +
      " was written through a pointer inside unshard(), which would be lost. Write it with a "
      "tensor operator such as copy_");
}

void Pager::gather(int unit, Direction direction, const Residency::Room& room) {
  for (const int victim : room.victims) evict(victim);
  const Request request = context_.request(Action::kGather, unit, unit, direction);
  context_.runtime.sequencer().request(request, [&] {
    for (const int index : context_.layout.units[unit].flats) {
      const Flat& flat = context_.layout.flats[index];
      wholes_[index] = launch_gather(flat);
      flat.storage->point_at(wholes_[index]);
    }
  });
  units_[unit].gathered = context_.streams.record(Stream::kGather);
  residency_.add(unit);
  std::int64_t& peak = context_.counters.peak_gathered_bytes;
  peak = std::max(peak, resident_bytes());
}

at::Tensor Pager::launch_gather(const Flat& flat) {
  at::Tensor whole = context_.pool.acquire(flat.numel, flat.compute_dtype, Stream::kGather);
  context_.streams.wait(Stream::kGather, shards_written_, Edge::kShardWritten);
  context_.streams.run(Stream::kGather, "gather", {.reads = {flat.shard}, .writes = {whole}},
                       [&group = context_.shard_group, whole, shard = flat.shard] {
                         group.part(whole, group.rank()).copy_(shard);
                         group.all_gather(Stream::kGather, whole);
                       });
  ++context_.counters.gathers;
  context_.counters.gather_traffic_bytes += flat.bytes(flat.compute_dtype);
  return whole;
}

void Pager::await(int unit) {
  UnitState& state = units_[unit];
  if (state.awaited) return;
  context_.streams.wait(Stream::kCompute, state.gathered, Edge::kGathered);
  state.awaited = true;
}

void Pager::set_open(int unit, bool open) {
  if (std::exchange(units_[unit].open, open) == open) return;
  for (const int flat : context_.layout.units[unit].flats) {
    context_.layout.flats[flat].storage->set_open(open);
  }
}

}  // namespace lockstep::internal
