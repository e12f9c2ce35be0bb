#pragma once

#include <string>

namespace lockstep::internal {

// Where this process stands in its job.
struct Placement {
  int rank = 0;
  int size = 1;
  int local_rank = -1;  // -1 if the launcher does not say.
  int local_size = -1;
  std::string master_address{};
  int master_port = 0;
  // torchrun's agent runs the store itself, and rank 0 is a client like the others.
  bool launcher_hosts_store = false;
};

// Reads the launcher's variables, and throws if they are malformed. Whether `rank` lies inside the
// world is left to the rendezvous, which can tell the other ranks.
Placement placement_from_environment();

}  // namespace lockstep::internal
