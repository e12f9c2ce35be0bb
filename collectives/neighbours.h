#pragma once

#include <ATen/core/Tensor.h>
#include <array>
#include <cstdint>
#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "lockstep/collectives/runtime.h"

namespace lockstep::internal {

// Carries tensors of any shape between the ranks of a pipeline, while they compute. Each way has a
// lane of its own, in which messages keep their order. Calls need the runtime's Lock.
//
// Shapes go over a socket. Values follow them there, unless the transport runs on the device.
class Neighbours {
 public:
  enum class Way : std::uint8_t { kForward, kBackward };

  struct Message {
    std::string note{};
    // Contiguous, or undefined. They arrive on the host if they left from it.
    std::vector<at::Tensor> tensors{};
    Event landed{};
  };

  // Collective over the world, inside a meeting. In a ring, the first rank follows the last.
  Neighbours(Runtime& runtime, const std::vector<int>& ranks, bool is_ring);

  // Does not wait. Nothing may change the tensors afterwards.
  void send(Way way, const Message& message);
  // Starts to listen for that many more. All must then be received.
  void expect(Way way, std::size_t count);
  // Waits for the next one's shapes. Nothing may read its values before finish().
  Message receive(Way way);
  void finish(const Message& message) const;

  // If so, a send ends only once its receiver has called receive().
  bool runs_on_device() const { return runtime_.transport().runs_on_device(); }

 private:
  struct Lane {
    std::shared_ptr<const Link> link;
    Transport* pair = nullptr;  // If runs_on_device(). The sender comes first.
  };
  struct Delivery;

  void connect(int from, int to);

  Runtime& runtime_;
  std::array<Lane, 2> outgoing_;  // By Way.
  std::array<Lane, 2> incoming_;
  std::array<std::deque<std::pair<std::shared_ptr<Delivery>, Event>>, 2> expected_;
};

}  // namespace lockstep::internal
