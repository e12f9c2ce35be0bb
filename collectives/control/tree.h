// Ranks form a tree, so that agreeing on something and spreading news both take O(log ranks) hops.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/collectives/control/socket.h"

namespace lockstep::internal {

inline constexpr int kTreeFanOut = 4;

struct Link {
  int rank;
  Socket socket;
};

// One rank's connections. Children are in ascending order.
struct TreeLinks {
  std::optional<Link> parent;
  std::vector<Link> children;
};

// The tree twice over, so that news of a failure never queues behind a round.
struct Trees {
  TreeLinks rounds;
  TreeLinks monitoring;
};

// Where ranks leave their addresses for each other. `look_up` waits for the rank's entry.
struct Directory {
  std::function<void(const std::string& entry)> publish;
  std::function<std::string(int rank)> look_up;
};

// Collective. Listens on `address` until this rank's children have connected. Throws on failure.
Trees connect_trees(int rank, int size, const std::string& address, const Directory& directory,
                    Deadline deadline);

}  // namespace lockstep::internal
