#include "lockstep/collectives/network/tree.h"

#include <algorithm>
#include <cstdint>
#include <map>
#include <random>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lockstep/collectives/error.h"
#include "lockstep/collectives/network/lobby.h"
#include "lockstep/collectives/network/wire.h"

namespace lockstep::internal {
namespace {

constexpr char kNetworkAdvice[] =
    ". Allow TCP between the hosts, or choose the interface with GLOO_SOCKET_IFNAME";

std::string greeting(std::uint64_t token, int rank, int copy) { return encode(token, rank, copy); }

Link connect_to_parent(int rank, int parent, const std::string& entry, int copy,
                       Deadline deadline) {
  WireReader reader(entry);
  const auto address = reader.next<std::string>();
  const auto port = reader.next<int>();
  const auto token = reader.next<std::uint64_t>();
  std::optional<Socket> socket = Socket::connect(address, port, deadline);
  if (!socket || socket->send(greeting(token, rank, copy), deadline) != IoStatus::kOk) {
    throw Error(absl::StrCat("rank ", rank, " cannot reach rank ", parent, " at ", address, ":",
                             port, kNetworkAdvice));
  }
  return {parent, std::move(*socket)};
}

}  // namespace

std::vector<TreeLinks> connect_trees(int count, const std::vector<int>& ranks, int rank,
                                     const std::string& address, const Directory& directory,
                                     Deadline deadline, int cancel_fd) {
  const std::size_t place = std::ranges::find(ranks, rank) - ranks.begin();
  const std::size_t first_child = (place * kTreeFanOut) + 1;
  const std::size_t end_child = std::min(first_child + kTreeFanOut, ranks.size());
  std::random_device entropy;
  const auto token = std::uniform_int_distribution<std::uint64_t>()(entropy);
  std::optional<Listener> listener;
  if (first_child < end_child) listener.emplace(address, 0);
  const auto parent = place == 0 ? std::nullopt : std::optional(ranks[(place - 1) / kTreeFanOut]);
  const std::string entry =
      directory(listener ? encode(address, listener->port(), token) : "", parent);

  std::vector<TreeLinks> trees(count);
  for (int copy = 0; parent && copy < count; ++copy) {
    trees[copy].parent = connect_to_parent(rank, *parent, entry, copy, deadline);
  }
  if (!listener) return trees;

  Lobby lobby(std::move(*listener));
  std::map<std::string, Socket> arrived;
  const auto await = [&](int child, int copy) {
    const std::string expected = greeting(token, child, copy);
    while (!arrived.contains(expected)) {
      std::optional<Lobby::Visitor> visitor = lobby.next(deadline, cancel_fd);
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
  for (std::size_t child = first_child; child < end_child; ++child) {
    for (int copy = 0; copy < count; ++copy)
      trees[copy].children.push_back(await(ranks[child], copy));
  }
  return trees;
}

}  // namespace lockstep::internal
