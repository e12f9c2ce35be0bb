#include "lockstep/collectives/launch/rendezvous.h"

#include <algorithm>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <vector>

#include "absl/strings/str_cat.h"
#include "lockstep/collectives/control/monitor.h"
#include "lockstep/collectives/control/rank_set.h"
#include "lockstep/collectives/control/wire.h"
#include "lockstep/collectives/launch/store.h"

namespace lockstep::internal {
namespace {

using std::chrono::milliseconds;

// The store's keys.
constexpr const char* kArrivals = "arrivals";
constexpr const char* kProblem = "problem";
constexpr const char* kMasterFromOutside = "master";
constexpr const char* kInformed = "informed";
std::string key(const char* topic, int rank) { return absl::StrCat(topic, "/", rank); }

struct Patience {
  milliseconds timeout;
  Deadline deadline = Clock::now() + timeout;
};

// Tries to spare the other ranks their time-out.
[[noreturn]] void fail_outside_world(const Placement& placement) {
  std::string problem =
      absl::StrCat("RANK is ", placement.rank, ", which is outside a world of size ",
                   placement.size, " (WORLD_SIZE)");
  try {
    if (placement.size > 1)
      set(*open_store(placement, Clock::now() + kCourtesyTime).store, kProblem, problem);
  } catch (const std::exception&) {
    problem += "; rank 0 could not be told";
  }
  throw Error(problem);
}

// Rank 0's side of the roll call. Returns what is wrong, or nothing and every rank's host.
std::string call_roll(c10d::Store& store, int size, Patience patience,
                      std::vector<std::string>& hosts) {
  poll_until(patience.deadline,
             [&] { return store.check({kProblem}) || store.add(kArrivals, 0) >= size; });
  if (store.check({kProblem})) return get(store, kProblem);
  RankSet missing;
  for (int rank = 0; rank < size; ++rank) {
    if (store.check({key("host", rank)})) {
      hosts.push_back(get(store, key("host", rank)));
    } else {
      missing.insert(RankSet::of(rank));
    }
  }
  if (missing.empty()) return "";
  return absl::StrCat(missing.describe(), " did not arrive within ", describe(patience.timeout));
}

void answer_roll(c10d::Store& store, const Placement& placement) {
  if (placement.rank == 0) set(store, "size", std::to_string(placement.size));
  if (const std::string size = get(store, "size"); size != std::to_string(placement.size)) {
    set(store, kProblem,
        absl::StrCat("WORLD_SIZE is ", size, " on rank 0 but ", placement.size, " on rank ",
                     placement.rank));
  } else if (store.add(key("claims", placement.rank), 1) > 1) {
    set(store, kProblem,
        absl::StrCat("two processes claim to be rank ", placement.rank,
                     placement.is_restart ? ": it was restarted while the others were starting"
                                          : ". Is another job using the same MASTER_PORT, or "
                                            "another host the same --node_rank?"));
  } else {
    if (!placement.master_address.empty() && !is_single_host(placement)) {
      const std::string master = resolve(placement.master_address);
      if (!is_loopback(master)) set(store, kMasterFromOutside, master);
    }
    set(store, key("host", placement.rank), host_name());
    store.add(kArrivals, 1);
    return;
  }
  throw Error(get(store, kProblem));
}

// Returns every rank's host name.
std::vector<std::string> roll_call(c10d::Store& store, const Placement& placement,
                                   Patience patience) {
  answer_roll(store, placement);
  std::string problem;
  std::vector<std::string> hosts;
  if (placement.rank == 0) {
    problem = call_roll(store, placement.size, patience, hosts);
    set(store, kOutcomeKey, encode(problem, hosts));
  } else {
    const std::string outcome = get(store, kOutcomeKey);
    WireReader(outcome).read(problem, hosts);
  }
  if (problem.empty()) return hosts;
  store.add(kInformed, 1);
  if (placement.rank == 0) {
    // The store goes down with this process, and ranks may still be starting.
    poll_until(Clock::now() + kCourtesyTime,
               [&] { return store.add(kInformed, 0) >= placement.size; });
  }
  throw Error(problem);
}

std::string own_address(c10d::Store& store, const Placement& placement, bool one_host) {
  if (one_host || is_single_host(placement)) return loopback_for(placement.master_address);
  if (!placement.interface.empty()) return address_of_interface(placement.interface);
  if (placement.master_address.empty()) return resolve(host_name());
  // On the master's own host, its name may lead to loopback. The other hosts know better.
  const std::string address = address_towards(placement.master_address);
  return is_loopback(address) && store.check({kMasterFromOutside})
             ? address_towards(get(store, kMasterFromOutside))
             : address;
}

Rendezvous meet_in(const StorePtr& store, const Placement& placement, Patience patience) {
  Rendezvous result{placement, store};
  std::vector<std::string> hosts{""};
  try {
    if (placement.size > 1) {
      hosts = run_within(patience.deadline + (2 * kCourtesyTime),
                         "rank 0 stopped answering during start-up",
                         [=] { return roll_call(*store, placement, patience); });
      // Containers on different hosts may share a name, so it decides only where nothing else can.
      const bool one_host = placement.master_address.empty() &&
                            std::ranges::count(hosts, hosts.front()) == placement.size;
      result.address = own_address(*store, placement, one_host);
      const Directory directory{
          [&](const std::string& entry) { set(*store, key("tree", placement.rank), entry); },
          [&](int rank) { return get(*store, key("tree", rank)); }};
      result.trees = connect_trees(placement.rank, placement.size, result.address, directory,
                                   Clock::now() + patience.timeout);
    }
  } catch (const c10::DistError& error) {
    throw Error(absl::StrCat("lost touch with the store during start-up: ",
                             error.what_without_backtrace()));
  }
  const auto self = hosts.begin() + placement.rank;
  if (placement.local_rank < 0) {
    result.placement.local_rank = static_cast<int>(std::count(hosts.begin(), self, *self));
  }
  if (placement.local_size < 0) {
    result.placement.local_size = static_cast<int>(std::ranges::count(hosts, *self));
  }
  return result;
}

}  // namespace

Rendezvous rendezvous(const Placement& placement, milliseconds timeout) {
  if (placement.rank < 0 || placement.rank >= placement.size) fail_outside_world(placement);
  if (placement.size == 1) return meet_in(nullptr, placement, {timeout});
  Patience from_start{timeout};
  const OpenStore open = open_store(placement, from_start.deadline);
  // If the store took all the time, the ranks that are here must still get to answer.
  from_start.deadline = std::max(from_start.deadline, Clock::now() + (kCourtesyTime / 3));
  open.store->setTimeout(timeout + kCourtesyTime);
  // The others wait for rank 0's verdict, and it may have started later than they did.
  return meet_in(open.store, placement, placement.rank == 0 ? from_start : Patience{timeout});
}

Rendezvous rendezvous(int rank, int size, const StorePtr& store, milliseconds timeout) {
  if (rank < 0 || rank >= size) {
    throw Error(absl::StrCat("rank ", rank, " is outside a world of size ", size));
  }
  if (!store) throw Error("init() was given no store");
  // The store may hold the keys of an earlier world.
  const std::int64_t generation = store->add(key("lockstep/worlds", rank), 1);
  return meet_in(
      c10::make_intrusive<c10d::PrefixStore>(absl::StrCat("lockstep/", generation), store),
      {.rank = rank, .size = size, .interface = chosen_interface()}, {timeout});
}

}  // namespace lockstep::internal
