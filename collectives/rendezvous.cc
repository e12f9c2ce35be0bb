#include "lockstep/collectives/rendezvous.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <future>
#include <thread>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "lockstep/collectives/control/monitor.h"
#include "lockstep/collectives/control/rank_set.h"
#include "lockstep/collectives/control/wire.h"
#include "lockstep/collectives/error.h"

namespace lockstep::internal {
namespace {

using std::chrono::milliseconds;
using StorePtr = c10::intrusive_ptr<c10d::Store>;

// A store that accepts a connection answers at once. What stays silent is some other program.
constexpr milliseconds kHandshakeTime{15000};
// How long a rank that is about to fail spends on letting the others know why.
constexpr milliseconds kCourtesyTime{3000};
constexpr milliseconds kPollInterval{5};

// The store's keys.
constexpr const char* kArrivals = "arrivals";
constexpr const char* kProblem = "problem";
constexpr const char* kOutcome = "outcome";
constexpr const char* kInformed = "informed";
std::string key(const char* topic, int rank) { return absl::StrCat(topic, "/", rank); }

void set(c10d::Store& store, const std::string& key, const std::string& value) {
  store.set(key, std::vector<std::uint8_t>(value.begin(), value.end()));
}

std::string get(c10d::Store& store, const std::string& key) {
  const std::vector<std::uint8_t> value = store.get(key);
  return {value.begin(), value.end()};
}

bool poll_until(Deadline deadline, absl::FunctionRef<bool()> done) {
  while (!done()) {
    if (Clock::now() > deadline) return false;
    std::this_thread::sleep_for(kPollInterval);
  }
  return true;
}

// A store's client waits without limit for most answers. If the time runs out, the thread that runs
// `work` is left behind, so `work` must own all that it uses.
template <typename Work>
auto run_within(milliseconds patience, const std::string& otherwise, Work work) {
  std::packaged_task task(std::move(work));
  auto result = task.get_future();
  std::thread thread(std::move(task));
  if (result.wait_for(patience) == std::future_status::timeout) {
    thread.detach();
    throw Error(otherwise);
  }
  thread.join();
  return result.get();
}

std::string host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

// A name that resolves to loopback proves nothing: Debian maps a host's own name to 127.0.1.1.
bool is_single_host(const Placement& placement) {
  const std::string& master = placement.master_address;
  return placement.local_size == placement.size || master == "localhost" || master == "::1" ||
         absl::StartsWith(master, "127.");
}

std::string loopback_for(const std::string& master) {
  return master == "::1" || absl::StartsWith(master, "127.") ? master : "127.0.0.1";
}

StorePtr open_store(const Placement& placement, milliseconds timeout) {
  const bool private_store = is_single_host(placement) && !placement.launcher_hosts_store;
  const std::string host =
      private_store ? loopback_for(placement.master_address) : resolve(placement.master_address);
  const std::string where = absl::StrCat(placement.master_address, ":", placement.master_port);

  c10d::TCPStoreOptions options;
  options.port = static_cast<std::uint16_t>(placement.master_port);
  options.waitWorkers = false;
  options.timeout = std::min(timeout, kHandshakeTime);
  options.isServer = placement.rank == 0 && !placement.launcher_hosts_store;
  if (options.isServer) {
    // Left to itself, the store would listen on every interface.
    try {
      options.masterListenFd = Listener(private_store ? host : "", placement.master_port).release();
    } catch (const Error& error) {
      throw Error(absl::StrCat(error.what_without_backtrace(), ". Choose another MASTER_PORT"));
    }
  } else if (!Socket::connect(host, placement.master_port, Clock::now() + timeout)) {
    throw Error(absl::StrCat("rank 0 did not arrive: nothing listened at ", where, " for ",
                             describe(timeout), ". Check MASTER_ADDR and MASTER_PORT"));
  }
  const std::string silent = absl::StrCat(
      "the port at ", where,
      " is in use by something that does not answer as rank 0. Choose another MASTER_PORT");
  try {
    auto store = run_within(kHandshakeTime, silent, [host, options] {
      return c10::make_intrusive<c10d::TCPStore>(host, options);
    });
    store->setTimeout(timeout + kCourtesyTime);
    return c10::make_intrusive<c10d::PrefixStore>("lockstep", std::move(store));
  } catch (const std::exception&) {
    throw Error(silent);
  }
}

// Tries to spare the other ranks their time-out.
[[noreturn]] void fail_outside_world(const Placement& placement) {
  std::string problem =
      absl::StrCat("RANK is ", placement.rank, ", which is outside a world of size ",
                   placement.size, " (WORLD_SIZE)");
  try {
    if (placement.size > 1) set(*open_store(placement, kCourtesyTime), kProblem, problem);
  } catch (const std::exception&) {
    problem += "; rank 0 could not be told";
  }
  throw Error(problem);
}

// Rank 0's side of the roll call. Returns what is wrong, or nothing and every rank's host.
std::string call_roll(c10d::Store& store, int size, milliseconds timeout,
                      std::vector<std::string>& hosts) {
  poll_until(Clock::now() + timeout,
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
  return absl::StrCat(missing.describe(), " did not arrive within ", describe(timeout));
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
                     ". Is another job using the same MASTER_PORT?"));
  } else {
    set(store, key("host", placement.rank), host_name());
    store.add(kArrivals, 1);
    return;
  }
  throw Error(get(store, kProblem));
}

// Returns every rank's host name.
std::vector<std::string> roll_call(c10d::Store& store, const Placement& placement,
                                   milliseconds timeout) {
  answer_roll(store, placement);
  std::string problem;
  std::vector<std::string> hosts;
  if (placement.rank == 0) {
    problem = call_roll(store, placement.size, timeout, hosts);
    set(store, kOutcome, encode(problem, hosts));
  } else {
    const std::string outcome = get(store, kOutcome);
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

std::string own_address(const Placement& placement, bool one_host) {
  if (one_host || is_single_host(placement)) return loopback_for(placement.master_address);
  return placement.master_address.empty() ? resolve(host_name())
                                          : address_towards(placement.master_address);
}

Rendezvous meet_in(const StorePtr& store, const Placement& placement, milliseconds timeout) {
  Rendezvous result{placement, store};
  std::vector<std::string> hosts{""};
  try {
    if (placement.size > 1) {
      hosts = run_within(timeout + (2 * kCourtesyTime), "rank 0 stopped answering during start-up",
                         [=] { return roll_call(*store, placement, timeout); });
      // Containers on different hosts may share a name, so it decides only where nothing else can.
      const bool one_host = placement.master_address.empty() &&
                            std::ranges::count(hosts, hosts.front()) == placement.size;
      result.address = own_address(placement, one_host);
      const Directory directory{
          [&](const std::string& entry) { set(*store, key("tree", placement.rank), entry); },
          [&](int rank) { return get(*store, key("tree", rank)); }};
      result.trees = connect_trees(placement.rank, placement.size, result.address, directory,
                                   Clock::now() + timeout);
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
  return meet_in(placement.size > 1 ? open_store(placement, timeout) : nullptr, placement, timeout);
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
      {.rank = rank, .size = size}, timeout);
}

}  // namespace lockstep::internal
