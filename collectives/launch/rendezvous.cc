#include "lockstep/collectives/launch/rendezvous.h"

#include <algorithm>
#include <thread>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "lockstep/collectives/control/abandon.h"
#include "lockstep/collectives/control/monitor.h"
#include "lockstep/collectives/control/rank_set.h"
#include "lockstep/collectives/error.h"
#include "lockstep/collectives/launch/master.h"
#include "lockstep/collectives/network/addresses.h"
#include "lockstep/collectives/network/wire.h"

namespace lockstep::internal {
namespace {

using std::chrono::milliseconds;

// How long a rank that is about to fail spends on letting the others know why.
constexpr milliseconds kCourtesyTime{3000};
constexpr milliseconds kPollInterval{5};
constexpr milliseconds kRetryInterval{250};

// The store's keys.
constexpr const char* kProblem = "problem";
constexpr const char* kInformed = "informed";
std::string key(const char* topic, int rank) { return absl::StrCat(topic, "/", rank); }

// All ranks answer, and rank 0 tells them the outcome. So whatever goes wrong before the monitor
// watches, they fail for one reason.
struct RollCall {
  const char* answers;
  const char* count;
  const char* outcome;
  const char* if_missing;
};
constexpr RollCall kArrival{"host", "arrivals", "outcome", " did not arrive within "};
constexpr RollCall kLinking{"linked", "links", "linking", " did not get connected within "};

struct Patience {
  milliseconds timeout;
  Deadline deadline = Clock::now() + timeout;
};

void poll_until(Deadline deadline, absl::FunctionRef<bool()> done) {
  while (!done() && Clock::now() <= deadline) std::this_thread::sleep_for(kPollInterval);
}

// Tries to spare the other ranks their time-out.
[[noreturn]] void fail_outside_world(const Placement& placement) {
  std::string problem =
      absl::StrCat("RANK is ", placement.rank, ", which is outside a world of size ",
                   placement.size, " (WORLD_SIZE)");
  try {
    if (placement.size > 1) {
      const StorePtr store = reach_master(placement, Clock::now() + kCourtesyTime).store;
      store->setTimeout(kCourtesyTime);
      store->set(kProblem, problem);
    }
  } catch (const std::exception&) {
    problem += "; rank 0 could not be told";
  }
  throw Error(problem);
}

// One host may restart its ranks while another's old rank 0 is still telling of its failure.
Master reach_new_master(const Placement& placement, Patience patience) {
  do {
    Master master = reach_master(placement, patience.deadline);
    master.store->setTimeout(patience.timeout + kCourtesyTime);
    try {
      if (!placement.is_restart || !master.store->check({kArrival.outcome})) return master;
    } catch (const c10::DistError&) {  // NOLINT(bugprone-empty-catch)
      // It has just gone.
    }
    std::this_thread::sleep_for(kRetryInterval);
  } while (Clock::now() < patience.deadline);
  throw Error("rank 0 did not arrive: it has not been restarted");
}

// Rank 0's side. Returns what is wrong, or nothing and every rank's answer.
std::string call_roll(c10d::Store& store, const RollCall& roll, int size, Patience patience,
                      std::vector<std::string>& answers) {
  poll_until(patience.deadline,
             [&] { return store.check({kProblem}) || store.add(roll.count, 0) >= size; });
  if (store.check({kProblem})) return store.get_to_str(kProblem);
  RankSet missing;
  for (int rank = 0; rank < size; ++rank) {
    if (store.check({key(roll.answers, rank)})) {
      answers.push_back(store.get_to_str(key(roll.answers, rank)));
    } else {
      missing.insert(RankSet::of(rank));
    }
  }
  if (missing.empty()) return "";
  return absl::StrCat(missing.describe(), roll.if_missing, describe(patience.timeout));
}

void claim_rank(c10d::Store& store, const Placement& placement) {
  if (placement.rank == 0) store.set("size", std::to_string(placement.size));
  if (const std::string size = store.get_to_str("size"); size != std::to_string(placement.size)) {
    store.set(kProblem, absl::StrCat("WORLD_SIZE is ", size, " on rank 0 but ", placement.size,
                                     " on rank ", placement.rank));
  } else if (store.add(key("claims", placement.rank), 1) > 1) {
    store.set(kProblem, absl::StrCat("two processes claim to be rank ", placement.rank,
                                     placement.is_restart
                                         ? ": it was restarted while the others were starting"
                                         : ". Is another job using the same MASTER_PORT, or "
                                           "another host the same --node_rank?"));
  } else {
    leave_will(store, kProblem,
               absl::StrCat("rank ", placement.rank,
                            " is gone: it was killed or crashed during start-up"));
    return;
  }
  throw Error(store.get_to_str(kProblem));
}

// Returns every rank's answer.
std::vector<std::string> answer_roll(const Master& master, const RollCall& roll,
                                     const Placement& placement, Patience patience,
                                     const std::string& answer) {
  c10d::Store& store = *master.store;
  store.set(key(roll.answers, placement.rank), answer);
  store.add(roll.count, 1);
  std::string problem;
  std::vector<std::string> answers;
  if (placement.rank == 0) {
    problem = call_roll(store, roll, placement.size, patience, answers);
    if (master.door) {
      // After a failure it stays open, so that late ranks learn why.
      if (problem.empty()) master.door->close();
      if (!problem.empty()) problem += master.door->refusals();
    }
    store.set(roll.outcome, encode(problem, answers));
  } else {
    const std::string outcome = store.get_to_str(roll.outcome);
    WireReader(outcome).read(problem, answers);
  }
  if (problem.empty()) return answers;
  store.add(kInformed, 1);
  if (placement.rank == 0) {
    // The store goes down with this process, and ranks may still be starting.
    poll_until(Clock::now() + kCourtesyTime,
               [&] { return store.add(kInformed, 0) >= placement.size; });
  }
  throw Error(problem);
}

// A host program's store may wait without limit.
template <typename Call>
auto within(Patience patience, Call call) {
  auto result = call_or_abandon(
      std::move(call), [&] { return Clock::now() > patience.deadline + (2 * kCourtesyTime); });
  if (!result) throw Error("rank 0 stopped answering during start-up");
  return result->get();
}

Trees link_up(const Master& master, const Placement& placement, const std::string& address,
              Patience patience) {
  const StorePtr& store = master.store;
  const auto connect = [store, placement, address, patience] {
    const auto directory = [&](const std::string& entry, std::optional<int> parent) {
      if (!entry.empty()) store->set(key("tree", placement.rank), entry);
      if (!parent) return std::string();
      // A call that blocked would keep the store from the thread that looks for problems.
      poll_until(patience.deadline, [&] { return store->check({key("tree", *parent)}); });
      if (store->check({key("tree", *parent)})) return store->get_to_str(key("tree", *parent));
      throw Error(absl::StrCat("rank ", *parent, kLinking.if_missing, describe(patience.timeout)));
    };
    return connect_trees(2, first_ranks(placement.size), placement.rank, address, directory,
                         patience.deadline);
  };
  std::vector<TreeLinks> trees;
  try {
    if (auto connected = call_or_abandon(connect, [&] { return store->check({kProblem}); }))
      trees = connected->get();
  } catch (const Error& error) {
    if (!store->check({kProblem})) store->set(kProblem, error.what_without_backtrace());
  }
  // The ranks that have waited in vain must get to say for whom.
  patience.deadline += kCourtesyTime / 3;
  answer_roll(master, kLinking, placement, patience, "");
  return {std::move(trees.at(0)), std::move(trees.at(1))};
}

std::string own_address(const Master& master, const Placement& placement, bool one_host) {
  if (one_host || is_single_host(placement)) return loopback_for(placement.master_address);
  if (!placement.interface.empty()) return address_of_interface(placement.interface);
  return master.address.empty() ? resolve(host_name()) : address_towards(master.address);
}

Rendezvous meet_at(const Master& master, const Placement& placement, Patience patience) {
  Rendezvous result{placement, master.store};
  std::vector<std::string> hosts{""};
  try {
    if (placement.size > 1) {
      hosts = within(patience, [=] {
        claim_rank(*master.store, placement);
        return answer_roll(master, kArrival, placement, patience, host_name());
      });
      // Containers on different hosts may share a name, so it decides only where nothing else can.
      const bool one_host = placement.master_address.empty() &&
                            std::ranges::count(hosts, hosts.front()) == placement.size;
      result.address = own_address(master, placement, one_host);
      const Patience anew{patience.timeout};
      result.trees = within(anew, [=, address = result.address] {
        return link_up(master, placement, address, anew);
      });
    }
  } catch (const c10::DistError& error) {
    throw Error(
        absl::StrCat("during start-up, the store failed: ", error.what_without_backtrace()));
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
  if (placement.size == 1) return meet_at({}, placement, {timeout});
  Patience from_start{timeout};
  const Master master = reach_new_master(placement, from_start);
  // If finding the address took all the time, the ranks that are here must still get to answer.
  from_start.deadline = std::max(from_start.deadline, Clock::now() + (kCourtesyTime / 3));
  // The others wait for rank 0's verdict, and it may have started later than they did.
  return meet_at(master, placement, placement.rank == 0 ? from_start : Patience{timeout});
}

Rendezvous rendezvous(int rank, int size, const StorePtr& store, milliseconds timeout) {
  if (rank < 0 || rank >= size) {
    throw Error(absl::StrCat("rank ", rank, " is outside a world of size ", size));
  }
  if (!store) throw Error("init() was given no store");
  // The store may hold the keys of an earlier world.
  const std::int64_t generation = store->add(key("lockstep/worlds", rank), 1);
  return meet_at(
      {"", c10::make_intrusive<c10d::PrefixStore>(absl::StrCat("lockstep/", generation), store)},
      {.rank = rank, .size = size, .interface = chosen_interface()}, {timeout});
}

}  // namespace lockstep::internal
