// Where rank 0 listens, and how the others reach it.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "lockstep/collectives/launch/door.h"
#include "lockstep/collectives/launch/placement.h"
#include "lockstep/collectives/launch/store.h"

namespace lockstep::internal {

struct Master {
  std::string address;  // Numeric.
  StorePtr store;
  std::shared_ptr<Door> door{};  // On rank 0, which closes it once all ranks are in.
};

// Rank 0 starts the store, and the others connect to it. Throws if that fails by the deadline.
Master reach_master(const Placement& placement, Deadline deadline);

// Where a launcher names no port, rank 0 takes the first of these that is free. They lie below the
// range from which Linux picks free ports.
std::vector<int> ports_of_job(const std::string& job);

bool is_single_host(const Placement& placement);
std::string loopback_for(const std::string& master);

}  // namespace lockstep::internal
