// The pager's policy: what to prefetch and what to evict. It sees only the order in which this rank
// uses its units, so its choices are the same in every run.
#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <optional>
#include <vector>
#include "lockstep/fsdp/layout/direction.h"

namespace lockstep::internal {

class Residency {
 public:
  struct UnitTraits {
    std::int64_t bytes = 0;
    bool kept = false;  // Stays until it is removed, and does not count against the budget.
  };
  struct Visit {
    Direction direction;
    int unit;

    auto operator<=>(const Visit&) const = default;
  };

  // Without a `budget`, there is room for the two largest units that are not kept.
  Residency(const std::vector<UnitTraits>& units, std::optional<std::int64_t> budget);

  bool is_resident(int unit) const { return units_[unit].resident; }
  bool is_pinned(int unit) const { return units_[unit].pins > 0; }
  bool has_pins() const { return pins_ > 0; }
  std::int64_t resident_bytes() const { return resident_bytes_; }

  void add(int unit);
  void remove(int unit);
  // A pinned unit is never a victim. These return whether the unit's is_pinned() has changed.
  bool pin(int unit);
  bool unpin(int unit);

  // What to evict so that `incoming` fits, least recently used first, and whether that is enough.
  // Without an `incoming`, what to evict to get back within the budget.
  struct Room {
    std::vector<int> victims;
    bool fits = true;
  };
  Room make_room(std::optional<int> incoming) const;

  // Notes a use of a resident unit. Returns what came next last time, if that is not resident.
  std::optional<Visit> visit(Visit now);
  // The next visit does not follow from the last one: a step or the end of a backward lies between.
  void end_pass() { last_.reset(); }

 private:
  struct State {
    UnitTraits traits;
    bool resident = false;
    bool visited = false;  // Since it became resident.
    int pins = 0;
  };

  void mark_recent(int unit);

  std::vector<State> units_;
  std::int64_t budget_ = 0;
  std::int64_t resident_bytes_ = 0;
  int pins_ = 0;
  std::list<int> evictable_;  // Resident and not kept, least recently used first.
  std::optional<Visit> last_;
  std::map<Visit, Visit> successors_;
};

}  // namespace lockstep::internal
