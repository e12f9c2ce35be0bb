#pragma once

#include <chrono>
#include <cstddef>
#include <memory>
#include <vector>

#include "lockstep/collectives/transport/mailbox.h"
#include "lockstep/collectives/transport/transport.h"

namespace lockstep::internal {

// One rank's mailboxes, which all of its groups share. Each stream that communicates has its own.
class Mailboxes {
 public:
  static std::size_t bytes_for(int ranks) { return 3 * Mailbox::bytes_for(ranks); }

  Mailboxes(std::shared_ptr<std::byte> memory, int rank, int ranks,
            std::chrono::milliseconds timeout);

  Mailbox& of(Stream stream);
  void abort();

 private:
  std::shared_ptr<std::byte> memory_;
  Mailbox gather_;
  Mailbox reduce_;
  Mailbox team_;
};

// For host tensors. `members` are numbered as the mailboxes are, and `rank` is an index into them.
// Sums are taken in the pairwise transport's order, so the two give the same bits.
std::unique_ptr<Transport> make_shm_transport(std::shared_ptr<Mailboxes> mailboxes,
                                              std::vector<int> members, int rank);

}  // namespace lockstep::internal
