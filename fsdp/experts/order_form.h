// What a rank says at the start of an experts' request, so that those that only serve know what to
// do. It travels between hosts' threads, and never waits for a device.
#pragma once

#include <c10/core/ScalarType.h>
#include <cstdint>
#include <vector>

#include "lockstep/collectives/control/channel.h"

namespace lockstep::internal {

struct OrderForm {
  // What all requesters must have in common.
  struct Kind {
    bool operator==(const Kind&) const = default;

    std::int64_t width = 0;
    at::ScalarType dtype = at::ScalarType::Undefined;
    at::ScalarType autocast = at::ScalarType::Undefined;
    std::vector<std::uint8_t> trains{};  // By weight.
  };

  std::int32_t requesters = 0;
  Kind kind{};
  bool has_other_kinds = false;
  // Forward: some requester may come back with gradients. Backward: some would reduce them now, and
  // over all replicas.
  bool records = false;
  bool reduces = false;
  bool reduces_replicas = false;
  // Ascending numbers of forwards: those that the requesters' gradients are for, and those that any
  // rank's graph still leads to.
  std::vector<std::int64_t> wanted{};
  std::vector<std::int64_t> alive{};
};

// Collective over the channel.
OrderForm merge_orders(Channel& channel, const OrderForm& mine);

}  // namespace lockstep::internal
