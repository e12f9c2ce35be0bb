#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "lockstep/fsdp/model_context.h"
#include "lockstep/fsdp/residency.h"

namespace lockstep::internal {

// Makes units whole when operators need them, and gives their memory back afterwards.
class Pager {
 public:
  Pager(ModelContext& context, std::optional<std::int64_t> budget);

  // While a unit is pinned it is not evicted, and once it is ready its storages are open.
  void pin(int unit) { residency_.pin(unit); }
  void unpin(int unit);
  bool is_open(int unit) const { return units_[unit].open; }
  // Gathers pinned units, and makes the compute stream wait for them. With a `direction`, this
  // counts as a step along the model, and the unit that came next last time is prefetched.
  void make_ready(std::span<const int> units, std::optional<Direction> direction);

  // Sends this rank's shard of a unit that only others want.
  void serve(int unit);

  // These leave pinned units alone.
  void evict(int unit);
  void evict_over_budget();
  void end_pass();

  // Brackets a change of the shards on the compute stream.
  void begin_update();
  void end_update();
  // Throws if a unit is pinned, which an update of all shards would make stale.
  void check_unpinned() const;
  // Applies a change of `range` to the flat's gathered copy, if there is one.
  void patch(int flat, const Range& range, const at::Tensor& values);

  // While a pinned unit's pointers are handed out, a checksum reveals writes through them. Seals
  // nest, and unseal() throws if the unit was written.
  void seal(int unit);
  void unseal(int unit);

  std::int64_t resident_bytes() const { return residency_.resident_bytes(); }

 private:
  struct UnitState {
    Event gathered;
    bool awaited = false;  // The compute stream has waited for `gathered`.
    bool open = false;
    int seals = 0;
    std::int64_t checksum = 0;
  };

  void gather(int unit, Direction direction, const Residency::Room& room);
  at::Tensor launch_gather(const Flat& flat);
  void await(int unit);
  std::int64_t checksum(int unit) const;
  void check_seal(int unit) const;
  void set_open(int unit, bool open);

  ModelContext& context_;
  Residency residency_;
  std::vector<UnitState> units_;
  std::vector<at::Tensor> wholes_;  // By flat; defined while its unit is resident.
  Event shards_written_;
};

}  // namespace lockstep::internal
