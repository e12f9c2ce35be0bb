#include "lockstep/collectives/transport/host_routes.h"

#include <algorithm>
#include <map>
#include <set>

#include "lockstep/collectives/network/wire.h"
#include "lockstep/collectives/transport/pairwise_transport.h"
#include "lockstep/collectives/transport/two_level_transport.h"

namespace lockstep::internal {
namespace {

int place_of(int rank, const std::vector<int>& ranks) {
  return static_cast<int>(std::ranges::find(ranks, rank) - ranks.begin());
}

// Whether `ranks` are runs of `length`, each on a host of its own.
bool is_host_by_host(const std::vector<int>& ranks, const std::vector<int>& hosts,
                     std::size_t length) {
  std::set<int> seen;
  for (std::size_t i = 0; i < ranks.size(); ++i) {
    if (hosts[ranks[i]] != hosts[ranks[i - (i % length)]]) return false;
    seen.insert(hosts[ranks[i]]);
  }
  return seen.size() * length == ranks.size() && ranks.size() % length == 0;
}

}  // namespace

std::vector<int> find_hosts(Channel& channel, const std::string& host_name) {
  std::vector<std::string> names(channel.size());
  const std::string all = channel.concatenate(encode(channel.rank(), host_name), "init()");
  for (WireReader reader(all); !reader.is_at_end();) reader.read(names.at(reader.next<int>()));
  std::map<std::string, int> firsts;
  std::vector<int> hosts;
  for (int rank = 0; rank < channel.size(); ++rank)
    hosts.push_back(firsts.try_emplace(names[rank], rank).first->second);
  return hosts;
}

std::vector<int> HostRoutes::neighbours() const {
  std::vector<int> ranks;
  for (int other = 0; other < std::ssize(hosts); ++other) {
    if (hosts[other] == hosts[rank]) ranks.push_back(other);
  }
  return ranks;
}

std::unique_ptr<Transport> HostRoutes::transport_for(const std::vector<int>& ranks) const {
  const auto pairwise = [&](const std::vector<int>& members) {
    return make_pairwise_transport(messenger, members, place_of(rank, members));
  };
  std::vector<int> here = ranks;
  std::erase_if(here, [&](int other) { return hosts[other] != hosts[rank]; });
  if (here.size() == 1 || !is_host_by_host(ranks, hosts, here.size())) return pairwise(ranks);

  const std::vector<int> all_here = neighbours();
  std::vector<int> desks;
  for (const int member : here) desks.push_back(place_of(member, all_here));
  std::unique_ptr<Transport> within =
      mailboxes ? make_shm_transport(mailboxes, desks, place_of(rank, here)) : pairwise(here);
  if (here.size() == ranks.size()) return within;

  std::vector<int> across;
  for (std::size_t i = within->rank(); i < ranks.size(); i += here.size())
    across.push_back(ranks[i]);
  return make_two_level_transport(std::move(within), pairwise(across), pairwise(ranks));
}

}  // namespace lockstep::internal
