#include "lockstep/collectives/control/tree.h"

#include <algorithm>
#include <cstdint>
#include <map>
#include <random>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lockstep/collectives/control/lobby.h"
#include "lockstep/collectives/control/wire.h"
#include "lockstep/collectives/error.h"

namespace lockstep::internal {
namespace {

constexpr char kNetworkAdvice[] =
    ". Allow TCP between the hosts, or choose the interface with GLOO_SOCKET_IFNAME";

enum class Purpose : std::uint32_t { kRounds, kMonitoring };

std::string greeting(std::uint64_t token, int rank, Purpose purpose) {
  return encode(token, rank, purpose);
}

Link connect_to_parent(int rank, const std::string& entry, Purpose purpose, Deadline deadline) {
  const int parent = (rank - 1) / kTreeFanOut;
  WireReader reader(entry);
  const auto address = reader.next<std::string>();
  const auto port = reader.next<int>();
  const auto token = reader.next<std::uint64_t>();
  std::optional<Socket> socket = Socket::connect(address, port, deadline);
  if (!socket || socket->send(greeting(token, rank, purpose), deadline) != IoStatus::kOk) {
    throw Error(absl::StrCat("rank ", rank, " cannot reach rank ", parent, " at ", address, ":",
                             port, kNetworkAdvice));
  }
  return {parent, std::move(*socket)};
}

}  // namespace

Trees connect_trees(int rank, int size, const std::string& address, const Directory& directory,
                    Deadline deadline) {
  const int first_child = (rank * kTreeFanOut) + 1;
  const int end_child = std::min(first_child + kTreeFanOut, size);
  std::random_device entropy;
  const auto token = std::uniform_int_distribution<std::uint64_t>()(entropy);
  std::optional<Listener> listener;
  if (first_child < end_child) {
    listener.emplace(address, 0);
    directory.publish(encode(address, listener->port(), token));
  }

  Trees trees;
  if (rank > 0) {
    const std::string entry = directory.look_up((rank - 1) / kTreeFanOut);
    trees.rounds.parent = connect_to_parent(rank, entry, Purpose::kRounds, deadline);
    trees.monitoring.parent = connect_to_parent(rank, entry, Purpose::kMonitoring, deadline);
  }
  if (!listener) return trees;

  Lobby lobby(std::move(*listener));
  std::map<std::string, Socket> arrived;
  const auto await = [&](int child, Purpose purpose) {
    const std::string expected = greeting(token, child, purpose);
    while (!arrived.contains(expected)) {
      std::optional<Lobby::Visitor> visitor = lobby.next(deadline);
      if (!visitor) {
        throw Error(absl::StrCat("rank ", child, " did not connect to rank ", rank, " at ", address,
                                 kNetworkAdvice));
      }
      // Only the job's ranks know the token.
      if (visitor->message.starts_with(encode(token))) {
        arrived.emplace(std::move(visitor->message), std::move(visitor->socket));
      }
    }
    return Link{child, std::move(arrived.at(expected))};
  };
  for (int child = first_child; child < end_child; ++child) {
    trees.rounds.children.push_back(await(child, Purpose::kRounds));
    trees.monitoring.children.push_back(await(child, Purpose::kMonitoring));
  }
  return trees;
}

}  // namespace lockstep::internal
