#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "lockstep/fsdp/layout/model_context.h"
#include "lockstep/fsdp/paging/gatherer.h"
#include "lockstep/fsdp/paging/residency.h"

namespace lockstep::internal {

// Makes units whole when operators need them, and gives their memory back afterwards.
class Pager {
 public:
  explicit Pager(ModelContext& context);

  // While a unit is pinned it is not evicted, and once it is ready its storages are open.
  void pin(int unit) { residency_.pin(unit); }
  void unpin(int unit);
  bool is_open(int unit) const { return units_[unit].open; }
  // Gathers pinned units, and makes the compute stream wait for them. With a `direction`, this
  // counts as a step along the model, and the unit that came next last time is prefetched.
  void make_ready(std::span<const int> units, std::optional<Direction> direction);
  // Only starts the gathers of pinned units.
  void start(std::span<const int> units, Direction direction = Direction::kForward);
  void set_prefetch(Residency::Visit at, std::vector<int> units) { chosen_[at] = std::move(units); }

  // Sends this rank's shard of a unit that only others want.
  void serve(int unit);

  // For spread experts, which all ranks gather and let go together.
  Gatherer& gatherer() { return gatherer_; }

  // These leave pinned units alone.
  void evict(int unit);
  void evict_over_budget();
  void evict_all();
  // The same, and gives the buffers back to the allocator.
  void reshard();
  // Backward has finished a flat's gradients, or has ended.
  void finish_flat(int flat);
  void finish_backward();
  void set_reshard_after_backward(bool reshard) { reshard_after_backward_ = reshard; }
  // While a KeepGatheredScope lives, only evict() and evict_all() evict.
  void add_keepers(int count);

  // These bracket a change of the shards on the compute stream.
  void begin_update() { gatherer_.begin_update(); }
  void end_update() { gatherer_.end_update(); }
  // Throws if a unit is pinned, which an update of all shards would make stale.
  void check_unpinned() const;
  // Applies a change of `range` to the flat's gathered copy, if there is one.
  void patch(int flat, const Range& range, const at::Tensor& values);

  // While a pinned unit's pointers are handed out, a checksum reveals writes through them. Seals
  // nest, and unseal() throws if the unit was written.
  void seal(int unit);
  void unseal(int unit);

  std::int64_t resharded_bytes() const { return gatherer_.resharded_bytes(); }
  std::int64_t resident_bytes() const { return residency_.resident_bytes(); }

 private:
  struct UnitState {
    Event gathered;
    bool awaited = false;  // The compute stream has waited for `gathered`.
    bool open = false;
    std::array<bool, 2> has_prefetched{};  // What the user chose, by direction.
    int seals = 0;
    std::int64_t checksum = 0;
  };

  void gather(int unit, Direction direction, const Residency::Room& room);
  void prefetch(std::span<const int> units, Direction direction);
  Residency::Room make_room(std::optional<int> incoming) const;
  void await(int unit);
  std::int64_t checksum(int unit) const;
  void check_seal(int unit) const;
  void set_open(int unit, bool open);

  ModelContext& context_;
  Gatherer gatherer_;
  Residency residency_;
  std::vector<UnitState> units_;
  std::vector<at::Tensor> wholes_;  // By flat; defined while its unit is resident.
  std::map<Residency::Visit, std::vector<int>> chosen_;
  bool reshard_after_backward_;
  int keepers_ = 0;
};

}  // namespace lockstep::internal
