#include "lockstep/fsdp/paging/residency.h"

#include <algorithm>
#include <functional>
#include <utility>

namespace lockstep::internal {

Residency::Residency(const std::vector<UnitTraits>& units, std::optional<std::int64_t> budget) {
  std::vector<std::int64_t> sizes(2, 0);
  for (const UnitTraits& traits : units) {
    units_.push_back({traits});
    if (!traits.kept) sizes.push_back(traits.bytes);
  }
  std::ranges::sort(sizes, std::greater());
  budget_ = budget.value_or(sizes[0] + sizes[1]);
}

void Residency::add(int unit) {
  State& state = units_[unit];
  state.resident = true;
  state.visited = false;
  resident_bytes_ += state.traits.bytes;
  if (!state.traits.kept) evictable_.push_back(unit);
}

void Residency::remove(int unit) {
  units_[unit].resident = false;
  resident_bytes_ -= units_[unit].traits.bytes;
  evictable_.remove(unit);
}

bool Residency::pin(int unit) {
  ++pins_;
  return ++units_[unit].pins == 1;
}

bool Residency::unpin(int unit) {
  --pins_;
  return --units_[unit].pins == 0;
}

Residency::Room Residency::make_room(std::optional<int> incoming) const {
  if (incoming && units_[*incoming].traits.kept) return {};
  std::int64_t needed = incoming ? units_[*incoming].traits.bytes : 0;
  for (const int unit : evictable_) needed += units_[unit].traits.bytes;
  Room room;
  for (const int unit : evictable_) {
    if (needed <= budget_) break;
    if (is_pinned(unit)) continue;
    room.victims.push_back(unit);
    needed -= units_[unit].traits.bytes;
  }
  room.fits = needed <= budget_;
  return room;
}

std::optional<Residency::Visit> Residency::visit(Visit now) {
  if (last_ == now) return std::nullopt;
  // The root is used between blocks and after them. Those uses say nothing about what comes next.
  State& state = units_[now.unit];
  if (std::exchange(state.visited, true) && state.traits.kept) return std::nullopt;

  if (last_) successors_.insert_or_assign(*last_, now);
  last_ = now;
  mark_recent(now.unit);

  auto next = successors_.find(now);
  // The last unit of a forward is followed by itself, in backward.
  if (next != successors_.end() && next->second.unit == now.unit) {
    next = successors_.find(next->second);
  }
  if (next == successors_.end() || is_resident(next->second.unit)) return std::nullopt;
  return next->second;
}

void Residency::mark_recent(int unit) {
  if (units_[unit].traits.kept) return;
  evictable_.splice(evictable_.end(), evictable_, std::ranges::find(evictable_, unit));
}

}  // namespace lockstep::internal
