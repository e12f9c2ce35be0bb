#include "lockstep/fsdp/paging/pager.h"

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "lockstep/collectives/error.h"

namespace lockstep::internal {
namespace {

std::vector<Residency::UnitTraits> unit_traits(const ModelContext& context) {
  std::vector<Residency::UnitTraits> traits;
  for (int unit = 0; unit < context.layout.unit_count(); ++unit) {
    const Unit& shape = context.layout.units[unit];
    traits.push_back({shape.is_spread ? 0 : shape.bytes, context.settings.units[unit].kept});
  }
  return traits;
}

}  // namespace

Pager::Pager(ModelContext& context)
    : context_(context),
      gatherer_(context),
      residency_(unit_traits(context), context.settings.gather_budget_bytes),
      units_(context.layout.units.size()),
      wholes_(context.layout.flats.size()),
      reshard_after_backward_(context.settings.strategy == Strategy::kZero3) {}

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
  start(units, direction.value_or(Direction::kForward));
  // The prefetch starts before the wait below, which on a CPU blocks this thread.
  if (direction) prefetch(units, *direction);
  for (const int unit : units) {
    await(unit);
    set_open(unit, true);
  }
}

void Pager::start(std::span<const int> units, Direction direction) {
  for (const int unit : units) {
    if (!residency_.is_resident(unit)) gather(unit, direction, make_room(unit));
  }
}

void Pager::prefetch(std::span<const int> units, Direction direction) {
  std::optional<Residency::Visit> next;
  std::vector<int> wanted;
  for (const int unit : units) {
    const std::optional<Residency::Visit> follower = residency_.visit({direction, unit});
    const auto chosen = chosen_.find({direction, unit});
    if (chosen == chosen_.end()) {
      if (follower) next = follower;
    } else if (!std::exchange(units_[unit].has_prefetched[static_cast<int>(direction)], true)) {
      wanted.insert(wanted.end(), chosen->second.begin(), chosen->second.end());
    }
  }
  // Pinned meanwhile, so that they do not evict each other.
  for (const int unit : wanted) residency_.pin(unit);
  const absl::Cleanup unpin = [&] {
    for (const int unit : wanted) residency_.unpin(unit);
  };
  for (const int unit : wanted) {
    if (residency_.is_resident(unit) || !context_.layout.units[unit].is_here) continue;
    gather(unit, direction, make_room(unit));
    ++context_.counters.prefetches;
  }
  if (!next || residency_.is_resident(next->unit)) return;
  if (const Residency::Room room = make_room(next->unit); room.fits) {
    gather(next->unit, next->direction, room);
    ++context_.counters.prefetches;
  }
}

Residency::Room Pager::make_room(std::optional<int> incoming) const {
  return keepers_ > 0 ? Residency::Room() : residency_.make_room(incoming);
}

void Pager::serve(int unit) {
  if (!context_.layout.units[unit].is_here) return;
  // Even a resident copy cannot receive the others' shards, as operators may be reading it.
  for (const int flat : context_.layout.units[unit].flats) {
    const at::Tensor scratch = gatherer_.launch(flat);
    gatherer_.release(flat, scratch, Stream::kGather, context_.streams.record(Stream::kGather));
  }
}

void Pager::evict(int unit) {
  if (!residency_.is_resident(unit) || residency_.is_pinned(unit)) return;
  const UnitState state = std::exchange(units_[unit], {});
  const Stream last_user = state.awaited ? Stream::kCompute : Stream::kGather;
  const Event last_use = state.awaited ? context_.streams.record(last_user) : state.gathered;
  for (const int flat : context_.layout.units[unit].flats) {
    context_.layout.flats[flat].storage->point_at({});
    gatherer_.release(flat, std::exchange(wholes_[flat], {}), last_user, last_use);
  }
  residency_.remove(unit);
}

void Pager::evict_over_budget() {
  const std::vector<int> victims = make_room(std::nullopt).victims;
  for (const int victim : victims) evict(victim);
  // One operator over a unit too many will come again, but a whole model should not stay allocated.
  if (victims.size() > 1) context_.pool.trim();
}

void Pager::evict_all() {
  for (int unit = 0; unit < context_.layout.unit_count(); ++unit) evict(unit);
  residency_.end_pass();
}

void Pager::reshard() {
  evict_all();
  context_.pool.trim();
}

// A kept unit, such as the root, is outside the budget, so nothing else would evict it before the
// backward ends. Evicting it now lets its gradients be staged in the buffer that it leaves. If it
// has a second flat, backward may still need that one's parameters, so it stays.
void Pager::finish_flat(int flat) {
  const int unit = context_.layout.flats[flat].unit;
  if (reshard_after_backward_ && keepers_ == 0 && context_.settings.units[unit].kept &&
      context_.layout.units[unit].flats.size() == 1) {
    evict(unit);
  }
}

void Pager::finish_backward() {
  if (reshard_after_backward_ && keepers_ == 0) evict_all();
  residency_.end_pass();
}

void Pager::add_keepers(int count) {
  keepers_ += count;
  evict_over_budget();
}

void Pager::check_unpinned() const {
  if (residency_.has_pins()) {
    throw Error(
        "an optimizer cannot step while an unshard() scope of its model is alive, nor can weights "
        "be loaded");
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
  if (units_[unit].seals++ > 0) return;
  // A write through a pointer must not reach other ranks.
  for (const int flat : context_.layout.units[unit].flats) {
    wholes_[flat] = gatherer_.make_private(flat, wholes_[flat]);
    context_.layout.flats[flat].storage->point_at(wholes_[flat]);
  }
  units_[unit].checksum = checksum(unit);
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
  if (!context_.layout.units[unit].is_here) {
    const Layout& layout = context_.layout;
    throw Error(absl::StrCat(
        "stage ", context_.settings.stage(), " does not have ", layout.units[unit].name, ", with '",
        layout.parameters[layout.flats[layout.units[unit].flats.front()].parameters.front()].name,
        "'. Name it among the modules of each layer that uses it. Run the model with "
        "Pipeline::forward, and read that with full_parameter"));
  }
  if (context_.layout.units[unit].is_spread) {
    throw Error(absl::StrCat("the experts of ", context_.layout.units[unit].name,
                             " are spread over ranks, so only their layer can run or differentiate "
                             "them. Read them with full_parameter"));
  }
  context_.require_values();
  for (const int victim : room.victims) evict(victim);
  const auto launch = [&] {
    for (const int flat : context_.layout.units[unit].flats) {
      wholes_[flat] = gatherer_.launch(flat);
      context_.layout.flats[flat].storage->point_at(wholes_[flat]);
    }
  };
  if (gatherer_.communicates(unit)) {
    context_.runtime.sequencer().request(context_.request(Action::kGather, unit, unit, direction),
                                         launch);
  } else {
    launch();
  }
  units_[unit].gathered = context_.streams.record(Stream::kGather);
  residency_.add(unit);
  std::int64_t& peak = context_.counters.peak_gathered_bytes;
  peak = std::max(peak, resident_bytes());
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
