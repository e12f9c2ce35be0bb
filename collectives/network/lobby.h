#pragma once

#include <cstddef>
#include <functional>
#include <list>
#include <optional>
#include <string>
#include <utility>

#include "lockstep/collectives/network/socket.h"

namespace lockstep::internal {

// Where connections wait until they have sent their first message. One that sends too much, or
// nothing, as a port scanner's does, is dropped and holds up no other.
class Lobby {
 public:
  static constexpr std::size_t kMaxMessageBytes = 4096;

  struct Visitor {
    Socket socket;
    std::string greeting{};  // What it was sent.
    std::string message{};
  };

  // With `greet`, each connection is first sent what that returns.
  explicit Lobby(Listener listener, std::function<std::string()> greet = nullptr)
      : listener_(std::move(listener)), greet_(std::move(greet)) {}

  // Gives up at the deadline, or once `cancel_fd` is readable. Throws if it cannot accept.
  std::optional<Visitor> next(Deadline deadline, int cancel_fd = -1);

 private:
  struct Waiting {
    Visitor visitor;
    Deadline deadline;
  };

  void accept_one();

  Listener listener_;
  std::function<std::string()> greet_;
  std::list<Waiting> waiting_;  // The oldest first.
};

}  // namespace lockstep::internal
