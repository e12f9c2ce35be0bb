// How a rank gets in to rank 0. Each side shows that it belongs to the job, and that it knows the
// job's secret by answering the other's challenge.
#pragma once

#include <functional>
#include <optional>
#include <set>
#include <string>
#include <thread>

#include "lockstep/collectives/control/mutex.h"
#include "lockstep/collectives/network/lobby.h"
#include "lockstep/collectives/network/socket.h"

namespace lockstep::internal {

// What all ranks of a job have in common.
struct Membership {
  std::string job;
  int size;
  std::string secret;
};

// Rank 0's side.
class Door {
 public:
  // `admit` gets each member's connection, on the door's own thread.
  Door(Listener listener, Membership membership, std::function<void(Socket)> admit);
  Door(const Door&) = delete;
  Door& operator=(const Door&) = delete;
  ~Door() { close(); }

  // Nothing listens on the port once this returns.
  void close();
  // Why ranks were turned away, to be added to a message. Each is also printed as it happens.
  std::string refusals() const;

 private:
  void attend(Lobby lobby);
  void examine(Lobby::Visitor visitor);

  Membership membership_;
  std::function<void(Socket)> admit_;
  FileDescriptor closing_;
  mutable Mutex mutex_;
  std::set<std::string> refusals_ ABSL_GUARDED_BY(mutex_);
  std::thread thread_;
};

struct Knock {
  std::string host;
  int port;
  int rank;
  // Another job's door is then no mistake, and is left without a word.
  bool port_is_a_guess;
};

// The other ranks' side. Returns nothing if the job's door is not there, or not yet. Throws if it
// turns this rank away, or if a port that is no guess stays silent until the deadline.
std::optional<Socket> enter(const Knock& knock, const Membership& membership, Deadline deadline);

}  // namespace lockstep::internal
