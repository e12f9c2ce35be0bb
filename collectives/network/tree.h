// Ranks form a tree, so that agreeing on something and spreading news both take O(log ranks) hops.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/collectives/network/socket.h"

namespace lockstep::internal {

inline constexpr int kTreeFanOut = 4;

struct Link {
  int rank;
  Socket socket;
};

// One rank's connections. Children are in the order of the tree's ranks.
struct TreeLinks {
  std::optional<Link> parent;
  std::vector<Link> children;
};

// The tree twice over, so that news of a failure never queues behind a round.
struct Trees {
  TreeLinks rounds;
  TreeLinks monitoring;
};

// Gives the others this rank's entry, which is empty if it has no children, and returns that of
// `parent`, if it has one.
using Directory = std::function<std::string(const std::string& entry, std::optional<int> parent)>;

// Collective over `ranks`, which include `rank`. Makes `count` copies of their tree, and listens on
// `address` until this rank's children have connected. Throws on failure, or once `cancel_fd` is
// readable.
std::vector<TreeLinks> connect_trees(int count, const std::vector<int>& ranks, int rank,
                                     const std::string& address, const Directory& directory,
                                     Deadline deadline, int cancel_fd = -1);

}  // namespace lockstep::internal
