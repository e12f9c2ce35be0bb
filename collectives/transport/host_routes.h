#pragma once

#include <memory>
#include <string>
#include <vector>

#include "lockstep/collectives/control/channel.h"
#include "lockstep/collectives/transport/messenger.h"
#include "lockstep/collectives/transport/shm_transport.h"

namespace lockstep::internal {

// Collective. By rank, the first of the ranks that give the same name for their host.
std::vector<int> find_hosts(Channel& channel, const std::string& host_name);

// The ways in which this rank can send host tensors, and which of them a group takes.
struct HostRoutes {
  // The ranks of this rank's host, ascending.
  std::vector<int> neighbours() const;
  // For more than one rank of the world, this one included.
  std::unique_ptr<Transport> transport_for(const std::vector<int>& ranks) const;

  int rank = 0;
  std::vector<int> hosts{};                // From find_hosts().
  std::shared_ptr<Mailboxes> mailboxes{};  // Of the neighbours. Null if they share no memory.
  std::shared_ptr<Messenger> messenger{};  // Null if the mailboxes reach every rank.
};

}  // namespace lockstep::internal
